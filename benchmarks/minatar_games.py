"""MinAtar does not register its games when it is imported. Importing this does."""

from minatar.gym import register_envs

register_envs()
