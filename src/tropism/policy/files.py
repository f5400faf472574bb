"""The policy file: the architecture, both spaces and the weights, which is all that acting needs."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import nn

from tropism import spaces, storage
from tropism.errors import FormatError, UsageError
from tropism.nets.weights import load_weights, weights_of
from tropism.policy.policy import Policy
from tropism.randomness import Draws
from tropism.settings.policy import PolicySettings


def save_policy(policy: Policy, path: Path, **notes: Any) -> None:
    """Write the policy. Its notes, and any given here, come back as `policy.notes`."""
    tree = {
        "settings": policy.settings.model_dump(),
        "observation_space": spaces.describe(policy.observation_space),
        "action_space": spaces.describe(policy.action_space),
        "squash": policy.squash,
        "user_modules": policy.user_modules,
        "notes": policy.notes | notes,
        "weights": weights_of(policy),
    }
    storage.save(Path(path), "policy", tree)


def load_policy(
    path: Path, encoder: nn.Module | None = None, network: nn.Module | None = None, max_items: int | None = None
) -> Policy:
    """Read a policy onto the CPU, in eval mode. A user's own modules are supplied again, and get the saved weights."""
    tree = storage.load(Path(path), "policy")
    for name, module in (("encoder", encoder), ("network", network)):
        if name in tree["user_modules"] and module is None:
            raise UsageError(
                f"{path} was trained with your own module as {name}=. The file holds its weights but no code, so pass "
                f"a module of the same architecture again, in Python: tropism.load(..., {name}=...)."
            )
        if name not in tree["user_modules"] and module is not None:
            raise UsageError(f"{path} was trained without {name}=, so it has no weights for the module you passed.")
    try:
        settings = PolicySettings(**tree["settings"])
    except ValidationError as error:
        raise FormatError(f"{path} has settings that this release does not know. Upgrade Tropism. {error}") from error
    if max_items is not None and settings.max_items != 0:
        settings = settings.model_copy(update={"max_items": max_items})
    with Draws(0):  # initial weights must not use up the caller's random numbers
        policy = Policy(
            spaces.rebuild(tree["observation_space"]),
            spaces.rebuild(tree["action_space"]),
            settings,
            squash=tree["squash"],
            encoder=encoder,
            network=network,
        )
    try:
        load_weights(policy, tree["weights"])
    except RuntimeError as error:
        raise UsageError(f"The weights in {path} do not fit the modules given. {error}") from error
    policy.notes, policy._read_from = tree["notes"], Path(path).resolve().parent
    return policy.cpu().eval()
