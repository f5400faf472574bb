"""On a GPU, a function of many rows as one kernel, which keeps a tile of them on the chip from input to gradient.

recorded   records the function on one tile, launches its kernel, and first compares that with PyTorch
plan       lowers the recording as for a tape, and joins the primitives into passes over a tile
rows       checks that no row's result depends on another's
memory     lays the passes' buffers out in shared memory, and finds where threads must wait for one another
source     writes the passes as CUDA C
nvrtc      compiles and launches that
"""

from tropism.capture.tiles.recorded import in_tiles

__all__ = ["in_tiles"]
