"""Rewrites and analyses of one rank's graph, between tracing and fusion. `pipeline.py` has their order."""
