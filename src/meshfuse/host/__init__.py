"""The host program: the allocations, launches and calls of one graph, run as straight-line Python."""
