"""The base of every group of settings, and the kinds of value that recur in them."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Group(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )


def _number(value: Any) -> Any:
    """Read "1e6" as a number, and refuse a truth value where one is expected."""
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    if isinstance(value, str) and "e" in value.lower():
        try:
            return float(value)
        except ValueError:
            return value
    return value


def as_words(value: Any) -> Any:
    """Read 64, "64,64", "64 64" and "()" as tuples."""
    if isinstance(value, str):
        return value.strip("()[] ").replace(",", " ").split()
    return (value,) if isinstance(value, int) else value


Count = Annotated[int, Field(ge=1), BeforeValidator(_number)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Real = Annotated[float, BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Reals = Annotated[tuple[Real, ...], BeforeValidator(as_words)]
Indices = Annotated[tuple[Natural, ...], BeforeValidator(as_words)]
Sizes = Annotated[tuple[Count, ...], BeforeValidator(as_words)]
