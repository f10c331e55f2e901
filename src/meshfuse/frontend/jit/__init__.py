"""`meshfuse.jit`: Dynamo follows the Python, without the wrappers that `torch.compile` puts around each call.

api.py        jit and explain
module.py     what jit returns for a module
frames.py     tracing one Python frame: Dynamo's settings, and what is tried when a trace fails
graphs.py     compiling the graph of a frame, for one device or for a mesh
whole_step.py completing a graph that holds `backward()`
retracing.py  values that keep forcing new traces
kept/         keeping traces on disk, for other processes
"""
