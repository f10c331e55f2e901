"""The CPU target: LLVM vector IR, run on the OpenMP threads that torch already has."""
