"""A line drawing of any limb, made without OpenGL so that it works with no screen."""

import numpy as np
from PIL import Image, ImageDraw

from tropism.muscles.recordings.gaps import runs
from tropism.muscles.tasks.limb import Limb

_SIZE = 480  # pixels
_OVERSAMPLE = 2
_RELAXED, _ACTIVE = np.array([235, 200, 200]), np.array([200, 20, 30])


class Sketch:
    """Shows the two axes along which the limb and its targets spread most. Muscles redden with activation."""

    def __init__(self, limb: Limb, targets: np.ndarray) -> None:
        self.limb = limb
        routes = [limb.route(muscle) for muscle in range(len(limb.muscles))]
        points = np.concatenate([limb.data.xanchor, *routes, self._filled(targets).reshape(-1, 3)])
        low, high = points.min(axis=0), points.max(axis=0)
        self._axes = np.sort(np.argsort(high - low)[1:])
        self._centre, self._scale = (low + high) / 2, _SIZE * _OVERSAMPLE / (1.4 * max((high - low).max(), 1e-3))

    def draw(self, path: np.ndarray, target: np.ndarray) -> np.ndarray:
        """An RGB image with each marker's whole `path` [T, M, 3] and its present `target` [M, 3]."""
        model, data = self.limb.model, self.limb.data
        image = Image.new("RGB", (_SIZE * _OVERSAMPLE,) * 2, "white")
        pen = ImageDraw.Draw(image)
        for marker_path, known in zip(self._filled(path).swapaxes(0, 1), ~np.isnan(path).all(axis=2).T):
            for start, stop in runs(known).T:
                pen.line(self._pixels(marker_path[start:stop]), fill=(170, 215, 180), width=3)
        bones = [(body, model.body_parentid[body]) for body in range(1, model.nbody) if model.body_parentid[body]]
        for child, parent in bones:
            pen.line(self._pixels(data.xpos[[child, parent]]), fill=(120, 125, 135), width=14)
        for name, position in zip(self.limb.markers, self.limb.positions()):
            if name in (model.site(k).name for k in range(model.nsite)):
                holder = data.xpos[model.site(name).bodyid[0]]
                pen.line(self._pixels(np.array([holder, position])), fill=(120, 125, 135), width=14)
        for muscle, level in enumerate(np.clip(np.abs(self.limb.activations()), 0, 1)):
            colour = tuple((_RELAXED + level * (_ACTIVE - _RELAXED)).astype(int).tolist())
            if route := self._pixels(self.limb.route(muscle)):
                pen.line(route, fill=colour, width=7, joint="curve")
        for x, y in self._pixels(self._filled(target)[~np.isnan(target).all(axis=1)]):
            pen.ellipse((x - 20, y - 20, x + 20, y + 20), outline=(30, 150, 70), width=5)
        for x, y in self._pixels(self.limb.positions()):
            pen.ellipse((x - 12, y - 12, x + 12, y + 12), fill=(30, 70, 160))
        return np.array(image.reduce(_OVERSAMPLE))

    def _filled(self, targets: np.ndarray) -> np.ndarray:
        """A free axis is drawn wherever the marker is."""
        return np.where(np.isnan(targets), self.limb.positions(), targets)

    def _pixels(self, points: np.ndarray) -> list[tuple[float, float]]:
        flat = (points - self._centre)[:, self._axes] * [self._scale, -self._scale] + _SIZE * _OVERSAMPLE / 2
        return [(x, y) for x, y in flat.tolist()]
