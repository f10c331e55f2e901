"""The kernel IR, which says what one kernel computes and nothing of loops or threads."""
