"""`plan`: from a module to a problem for `meshfuse.search`, and from its solution to placements.

api.py      the public function, and the checks of its arguments
stacks.py   repeated layers, which share their placements and are not all traced
capture.py  tracing a module on tensors with no data
problem.py  the variables and the traces of a search
result.py   what `plan` returns
"""
