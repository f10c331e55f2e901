"""Corrections for the programs that PyTorch traces with another meaning than eager gives them."""
