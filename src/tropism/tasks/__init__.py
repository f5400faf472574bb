"""The built-in tasks, and their Gymnasium ids. Their modules load only when one is made."""

import gymnasium

_TASKS: dict[str, tuple[str, int | None]] = {  # name: (entry point, time limit)
    "CartPoleNoVel-v0": ("tasks.memory:CartPoleNoVel", 500),
    "PendulumNoVel-v0": ("tasks.memory:PendulumNoVel", 200),
    "DelayedCue-v0": ("tasks.memory:DelayedCue", None),
    "Maze-v0": ("tasks.maze:Maze", 150),
    "Reach-v0": ("muscles.tasks.reach:Reach", None),
    "Reach-v1": ("muscles.tasks.reach:ReachV1", None),
    "Track-v0": ("muscles.tasks.track:Track", None),
    "Track-v1": ("muscles.tasks.track:TrackV1", None),
}


def register_tasks() -> None:
    for name, (entry_point, limit) in _TASKS.items():
        if f"tropism/{name}" not in gymnasium.registry:
            gymnasium.register(f"tropism/{name}", f"tropism.{entry_point}", max_episode_steps=limit)
