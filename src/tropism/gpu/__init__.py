"""What runs only on a GPU, beside the graphs that `capture` makes there.

adam        the built-in optimiser, in a form that a graph can hold
noise       evolution's members and their weighted sum
rollouts    takes a rollout of a compiled environment, and checks it against the CPU
stepper     the tensors that it is taken in
kernel      the environment's own functions as one CUDA kernel. It alone needs the `cuda` extra
generator   the `rng` that those functions are given there
"""

from tropism.gpu.adam import GpuAdam
from tropism.gpu.noise import GpuNoise
from tropism.gpu.rollouts import GpuRollouts

__all__ = ["GpuAdam", "GpuNoise", "GpuRollouts"]
