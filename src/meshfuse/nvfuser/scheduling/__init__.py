"""Hand schedules: tracking and checking them as nvFuser does, and following the parts that our compiler can.

Tracking
    stages.py       the tensors that exist only in a schedule: caches, partial reductions, the parts of a reshape
    replay.py       giving one tensor's transforms to others
    idm.py          which axes of different tensors are the same axis
    inlining.py     which loops tensors share
    heuristics.py   nvFuser's automatic schedulers; params.py has their parameters
Running
    extents.py      the extent of every axis, for some inputs
    checks.py       the mistakes that nvFuser finds when it compiles or launches
    requests.py     what a schedule asks for, and the words for what it did not get
    steering.py     a target that prefers the requested vector width and block size
    kernel_executor.py   KernelExecutor; preview.py has `print_kernel`
"""
