"""The graph IR: whole tensors, a few primitives, and sizes that may be symbolic."""
