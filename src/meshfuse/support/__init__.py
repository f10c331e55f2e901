"""What every part uses and that is no part of compiling: the disk cache, logging, progress and threads."""
