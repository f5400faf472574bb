"""Settings of the pixel pipeline."""

from tropism.settings.fields import Group


class PixelSettings(Group):
    pass
