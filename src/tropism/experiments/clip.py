"""A few seconds of a run's policy at work, small enough to put inside a page."""

import io
import math
from contextlib import closing
from itertools import islice
from pathlib import Path

from tropism.errors import require
from tropism.experience.evaluation import check_fit
from tropism.runs import api, saved, watch
from tropism.threads import limited

_FRAMES = 150
_FASTEST = 25  # frames a second
_SIDE = 360  # pixels


def clip(folder: Path) -> bytes:
    """The start of one episode, as a GIF. Where there can be none, the `TropismError` says why."""
    image, policy, task = require("PIL.Image", "video"), api.load(folder), saved.open_task(folder)
    check_fit(policy, task)
    with closing(watch.frames(policy, task)) as frames:  # type: ignore[type-var]
        rate = next(frames)[1]
    every, pictures = math.ceil(rate / _FASTEST), []
    with limited(1), closing(watch.frames(policy, task, every=every)) as frames:  # type: ignore[type-var]
        for frame, _ in islice(frames, _FRAMES):
            picture = image.fromarray(frame)
            picture.thumbnail((_SIDE, _SIDE), image.Resampling.BOX)
            pictures.append(picture.quantize(64, image.Quantize.FASTOCTREE))
    file = io.BytesIO()
    pictures[0].save(file, "GIF", save_all=True, append_images=pictures[1:], duration=1000 * every / rate, loop=0)
    return file.getvalue()
