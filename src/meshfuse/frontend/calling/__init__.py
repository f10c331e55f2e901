"""From ATen graphs to a callable on one device: compiling, caching, autograd and CUDA graphs."""
