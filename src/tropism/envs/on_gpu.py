"""Which environments a GPU can step, and which tasks suit one. It needs no PyTorch."""

from contextlib import closing

from tropism.envs.pixels import image_layout
from tropism.envs.task import Task
from tropism.spaces import Observations


def fits_gpu(batch: object) -> bool:
    """Whether it is a compiled batch, with spaces that a kernel can read and write as they are."""
    return getattr(batch, "fits_kernels", False)


def steps_on_gpu(task: Task) -> bool:
    if task.settings.backend not in ("auto", "native") or task.local().backend != "native":
        return False
    with closing(task.local().open(1)) as batch:
        return fits_gpu(batch)


def suited_device(task: Task, compiles: bool | None) -> str:
    """For `tropism check`. `compiles` is whether a GPU could step it, if one has tried."""
    if any(map(image_layout, Observations(task.observation_space).plain.values())):
        return "cuda if there is a GPU, since convolutions will take most of the time"
    if compiles is not False and steps_on_gpu(task):
        proviso = "" if compiles else " if they compile (--device cuda tries them)"
        return f"cpu for a short run; cuda for many millions of steps, where its copies step too{proviso}"
    return "cpu, unless the network is large: its copies step on the CPU, and a GPU would wait for them"
