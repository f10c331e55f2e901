"""Kernels: what each computes (`ir`), and the loops that compute it (`loops`). Both serve every target."""
