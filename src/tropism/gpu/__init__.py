"""What runs only on a GPU, beside the graphs that `capture` makes there.

adam        the built-in optimiser, in a form that a graph can hold
rollouts    fills a rollout of a compiled environment, and checks it against the CPU
kernel      the environment's own functions as one CUDA kernel. It alone needs the `cuda` extra
generator   the `rng` that those functions are given there
"""

from tropism.gpu.adam import GpuAdam
from tropism.gpu.rollouts import GpuRollouts

__all__ = ["GpuAdam", "GpuRollouts"]
