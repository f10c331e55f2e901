"""The P2P transport: CUDA IPC between the GPUs of one machine."""
