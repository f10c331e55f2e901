"""Searches for the placements of a module's parameters and arguments.

Only those reach the real program, and propagation derives the rest. So each candidate is judged by what propagation
really makes of it. That is no sum of terms for single choices, which is what a general solver would need.

problem.py   what is to be placed, the traces that use it, and candidates
links.py     the dims that the factor rules cut together
moves.py     the candidates to start from, and the neighbours of each
machine.py   the speeds that predictions assume
estimate.py  a candidate's time and rough memory, from its propagation
forecast.py  a candidate's traffic and memory, from the programs that a rank would run
liveness.py  the memory of a host program, statement by statement
solve.py     the search
"""
