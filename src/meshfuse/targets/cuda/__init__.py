"""The CUDA target: C++ with no includes, compiled by NVRTC."""
