"""The settings that every learner has. A learner's own file extends `Settings` with the rest.

A field's docstring is its help on the command line and its line in the manual.
"""

from tropism.settings.curiosity import CuriositySettings
from tropism.settings.env import EnvSettings
from tropism.settings.pixels import PixelSettings
from tropism.settings.policy import PolicySettings
from tropism.settings.run import RunSettings


class Settings(CuriositySettings, PixelSettings, PolicySettings, EnvSettings, RunSettings):
    """One flat namespace: a setting has the same name in Python, in YAML and as a flag."""
