"""The setting of the learners that take demonstrations."""

from tropism.settings.fields import Group


class DemonstrationSettings(Group):
    demonstrations: str | None = None
    """A Minari dataset's id, or a recording's file. In Python, also either itself, or a list of episodes."""
