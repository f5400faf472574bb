"""The forms in which a MuJoCo model may be given."""

import copy
import os
import pkgutil
import re
from pathlib import Path
from typing import Any

import numpy as np

from tropism.errors import UsageError, require

mujoco = require("mujoco", "mujoco")

ARM = Path(__file__).with_name("arm.xml")
_PHYSICS = (
    *("body_mass", "body_pos", "site_pos", "geom_size", "geom_contype", "pair_geom1", "jnt_range", "dof_damping"),
    *("eq_data", "tendon_length0", "actuator_gainprm", "actuator_biasprm", "actuator_dynprm", "actuator_lengthrange"),
)
_FUNCTION = re.compile(r"[\w.]{2,}:[\w.]+")


def load_model(source: Any) -> tuple[Any, str]:
    """A compiled model of the caller's own, and what messages call it.

    `source` is a file, XML text, an `MjSpec`, an `MjModel`, or the `module:function` that returns one of those.
    """
    name = "The model"
    if isinstance(source, str) and _FUNCTION.fullmatch(source) and not Path(source).exists():
        try:
            make_model = pkgutil.resolve_name(source)
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(
                f"`xml` names the function {source}, which could not be imported: {error}. "
                "Put its folder on PYTHONPATH."
            ) from error
        name, source = source, make_model()
    try:
        if isinstance(source, mujoco.MjModel):
            return copy.copy(source), name
        if isinstance(source, mujoco.MjSpec):
            return source.compile(), name
        if isinstance(source, str) and source.lstrip().startswith("<"):
            return mujoco.MjModel.from_xml_string(source), name
        if isinstance(source, str | os.PathLike):
            name = str(path := Path(source).expanduser().absolute())
            if path.is_file():
                return mujoco.MjModel.from_xml_path(name), name
    except ValueError as error:
        raise UsageError(f"MuJoCo could not load {name}: {error}") from error
    if isinstance(source, str | os.PathLike):
        raise UsageError(f"There is no MuJoCo model at {name}.")
    raise UsageError(
        f"`xml` is a {type(source).__name__}. Give a file, an MjSpec, an MjModel, or a module:function for one."
    )


def as_text(source: Any) -> Any:
    """An `MjSpec` as XML, which a run can store and send to workers, if that makes the same model. Else `source`."""
    if not isinstance(source, mujoco.MjSpec):
        return source
    spec = source.copy()
    folder = Path(spec.modelfiledir).absolute()
    spec.meshdir, spec.texturedir = str(folder / spec.meshdir), str(folder / spec.texturedir)
    try:
        model, text = spec.compile(), spec.to_xml()
        again = mujoco.MjModel.from_xml_string(text)
    except (ValueError, mujoco.FatalError):  # such as meshes that are only in memory
        return source
    pairs = [(getattr(model, name), getattr(again, name)) for name in _PHYSICS]
    return text if all(a.shape == b.shape and np.allclose(a, b, rtol=1e-3, atol=1e-5) for a, b in pairs) else source
