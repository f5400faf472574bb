"""Settings of the pixel pipeline, in the order it applies them. The defaults leave observations as they are."""

from typing import Annotated

from pydantic import BeforeValidator, field_validator

from tropism.settings.fields import Count, Group, Natural, Sizes, _sizes


class PixelSettings(Group):
    action_repeat: Count = 1
    """Frames that each action is held for. The agent sees the brighter of the last two, which hides flicker."""
    greyscale: bool = False
    """Turn colour pictures grey."""
    crop: Annotated[tuple[Natural, ...], BeforeValidator(_sizes)] | None = None
    """Pixels to cut from the top, bottom, left and right, before resizing."""
    image_size: Sizes | None = None
    """The height and width to resize pictures to, or one number for both."""
    frame_stack: Count = 1
    """How many of the latest frames make up an observation."""

    @field_validator("crop")
    @classmethod
    def _four_edges(cls, value: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if value is not None and len(value) != 4:
            raise ValueError("it should be four numbers: top, bottom, left and right")
        return value

    @field_validator("image_size")
    @classmethod
    def _two_sides(cls, value: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if value is not None and len(value) not in (1, 2):
            raise ValueError("it should be a height and a width, or one number for both")
        return value and (value[0], value[-1])
