"""`mode="reduce-overhead"`: a program's launches, recorded once and replayed as a CUDA graph.

plan.py       what is known at compile time: which arguments stay put, which outputs the user sees
replay.py     for each call: replay a recording, make one, or run normally
recording.py  one graph and the memory that it reads and writes
device.py     the calls to CUDA
"""
