"""Types for a task's arguments that hold several values, and may be written as 3, "a" or "a,b"."""

from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from tropism.settings.fields import Positive, Real


def listed(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int | float | np.number) else value


Positives = Annotated[tuple[Positive, ...], Field(min_length=1), BeforeValidator(listed)]
Vector = Annotated[tuple[Real, ...], Field(min_length=1), BeforeValidator(listed)]
