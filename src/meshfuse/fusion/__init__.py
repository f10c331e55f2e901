"""Groups a graph's nodes into kernels: choose the roots, lower each one, and merge the kernels that fit together."""
