"""Record a PyTorch function of fixed shapes once, and replay it in kernels. It knows tensors, and nothing of RL.

recording   runs the function, and notes ATen's operations
watch       notes the Python state that it could read, so that a change is seen
libraries   tells the user's code from PyTorch's, for `watch`
lowering    turns operations into `primitives`, by `rules`. One with no rule becomes a call of PyTorch
planner     joins primitives, gives them memory, and writes the program for `kernels/interpreter.py`
schedule    shares them out between two threads, where `pace` finds that this pays
tape        replays the program, and first compares it with what PyTorch gave
one_row     makes of a function of one row a program that kernels can call, and that a worker can hold
c_source    writes such a program as C
graph       on a GPU, CUDA graphs in a tape's place. `gpu_recording` runs the function there first
tiles       inside a graph, a function of many rows as one kernel
replay      copies a call's arguments into a tape, and says whether the tape still holds
captured    chooses, on each call, between a tape or a graph, a new recording and plain PyTorch
"""

from tropism.capture.captured import Captured, capture
from tropism.capture.gpu_recording import launch
from tropism.capture.one_row import OneRow, unvalidated
from tropism.capture.own_kernels import MarkedRows, OwnKernel, Unroll
from tropism.capture.pace import Pace
from tropism.capture.tiles import in_tiles
from tropism.capture.watch import Refused, is_following, is_opaque, users_line

__all__ = [
    "Captured",
    "MarkedRows",
    "OneRow",
    "OwnKernel",
    "Pace",
    "Refused",
    "Unroll",
    "capture",
    "in_tiles",
    "is_following",
    "is_opaque",
    "launch",
    "unvalidated",
    "users_line",
]
