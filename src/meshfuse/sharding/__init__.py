"""From one program at global shapes to this rank's: shardings and collectives.

placement.py       meshes, and what each rank holds of a tensor
joint.py           the forward and the backward as one graph
arg_reductions.py  argmax in a form that can be cut
regather.py        a fully sharded weight's second gather, in a whole step
propagate.py       decides where every value lives, and writes that down as plan.py's data
  stages.py        which stage of a pipeline runs each op
  stripes.py       a sharded sequence in the form that balances causal attention
  experts.py       the rows of a mixture of experts, cut as its experts are
  push.py          forwards, from the operands, with costs.py to settle conflicts
  pull.py          backwards, from the users
  linearity.py     which ops a partial value passes through
partition.py       builds this rank's graphs from the plan
  schedule.py      the order of steps, with weights gathered ahead and small collectives in buckets
  buckets.py       several collectives as one
  routing.py       tokens on their way to their experts and back
  microbatches.py  a stream across the stages of a pipeline
  forms.py         each value in each sharding that is needed, made once
  reshard.py       within a mesh
  transfer.py      between meshes
  terms.py         reducing partial values
  wide_terms.py    calls whose partial 16-bit results must be float32

These then work on one rank's graph, under torch.compile too:

collective_calls.py, collective_sums.py   adopt and merge the collectives that DTensor left in it
fused_all_reduce.py                       a small all-reduce as a kernel's load step
"""
