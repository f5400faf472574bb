"""The built-in tasks' Gymnasium ids. Their modules load only when one is made."""

import gymnasium

_TASKS: dict[str, tuple[str, int | None]] = {  # name: (entry point, time limit)
    "CartPoleNoVel-v0": ("memory:CartPoleNoVel", 500),
    "PendulumNoVel-v0": ("memory:PendulumNoVel", 200),
    "DelayedCue-v0": ("memory:DelayedCue", None),
    "Maze-v0": ("maze:Maze", 150),
    "Reach-v0": ("muscles.reach:Reach", None),
    "Reach-v1": ("muscles.reach:ReachV1", None),
    "Track-v0": ("muscles.track:Track", None),
    "Track-v1": ("muscles.track:TrackV1", None),
}


def register_tasks() -> None:
    for name, (entry_point, limit) in _TASKS.items():
        if f"tropism/{name}" not in gymnasium.registry:
            gymnasium.register(f"tropism/{name}", f"tropism.tasks.{entry_point}", max_episode_steps=limit)
