"""From a PyTorch program to a graph of our primitives, and back to a callable."""
