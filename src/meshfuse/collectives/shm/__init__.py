"""The SHM transport: nameless shared memory between the CPU ranks of one machine."""
