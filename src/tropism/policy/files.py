"""The policy file: the architecture, both spaces and the weights, which is all that acting needs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gymnasium import Space
from pydantic import ValidationError
from torch import nn

from tropism import spaces, storage
from tropism.errors import FormatError, UsageError
from tropism.nets.weights import as_saved, load_weights, weights_of
from tropism.policy.policy import Policy
from tropism.randomness import Draws
from tropism.settings.policy import PolicySettings

MODULE_NAMES = "modules"
"""The note of the user's modules that were named as module:function."""
AGENTS, OTHER_AGENTS = "agents", "other_agents"
"""The notes of the agents of a game that a policy was trained for, and of those that it was not."""


def save_policy(policy: Policy, path: Path, *others: Policy, **notes: Any) -> None:
    """Write the policy, and any of a game's other teams. Their notes, and any given here, come back as `notes`."""
    teams = {"other_teams": [_tree_of(other, notes) for other in others]} if others else {}
    storage.save(Path(path), "policy", _tree_of(policy, notes) | teams)


def _tree_of(policy: Policy, notes: dict[str, Any]) -> dict[str, Any]:
    return {
        "settings": policy.settings.model_dump(),
        "observation_space": spaces.describe(policy.observation_space),
        "action_space": spaces.describe(policy.action_space),
        "squash": policy.squash,
        "user_modules": policy.user_modules,
        "notes": policy.notes | notes,
        "weights": weights_of(policy),
    }


def load_policies(path: Path, *modules: Any, **options: Any) -> list[Policy]:
    """Every policy in a file. It takes what `_policy_of` takes."""
    tree = storage.load(Path(path), "policy")
    return [_policy_of(each, path, *modules, **options) for each in (tree, *tree.get("other_teams", ()))]


class ByAgent(dict[str, Policy]):
    """Names are kept as text. An agent that a game names by a number is found by that too."""

    def __missing__(self, agent: Any) -> Policy:
        if str(agent) not in self:
            raise KeyError(agent)
        return self[str(agent)]


def policy_for(agent: Any, policies: Sequence[Policy]) -> Policy:
    """The one that plays an agent, or with None the only one."""
    by_agent = {name: policy for policy in policies for name in policy.notes.get(AGENTS, ())}
    if agent is None and len(policies) == 1:
        return policies[0]
    if agent is None or str(agent) not in by_agent:
        problem = f"has {len(policies)} policies" if agent is None else f"has no policy for the agent {agent!r}"
        cure = f"Choose an agent from {', '.join(by_agent)}" if by_agent else "It is not of a game"
        raise UsageError(f"This run {problem}. {cure}: by run.policies[agent], agent= or --agent.")
    return by_agent[str(agent)]


def load_policy(path: Path, *modules: Any, **options: Any) -> Policy:
    return policy_for(None, load_policies(path, *modules, **options))


def _policy_of(
    tree: dict[str, Any],
    path: Path,
    encoder: nn.Module | None = None,
    network: nn.Module | None = None,
    make: Callable[[str, str | None, tuple[Space, Space]], nn.Module | None] | None = None,
    max_items: int | None = None,
) -> Policy:
    """Read a policy onto the CPU, in eval mode. A user's own modules are supplied again, and get the saved weights.

    `make` makes any other from its keyword, any name that the file has for it, and the spaces.
    """
    modules, names = {"encoder": encoder, "network": network}, tree["notes"].get(MODULE_NAMES, {})
    both_spaces = spaces.rebuild(tree["observation_space"]), spaces.rebuild(tree["action_space"])
    for name, module in modules.items():
        if name in tree["user_modules"] and module is None and make:
            modules[name] = module = make(name, names.get(name), both_spaces)
        if name in tree["user_modules"] and module is None:
            raise UsageError(
                f"{path} was trained with your own module as {name}=. The file holds its weights but no code, so pass "
                f"a module of the same architecture again, in Python: tropism.load(..., {name}=...). "
                f"The commands can open a run that named it, as {name}='module:function'."
            )
        if name not in tree["user_modules"] and module is not None:
            raise UsageError(f"{path} was trained without {name}=, so it has no weights for the module you passed.")
    try:
        settings = PolicySettings(**tree["settings"])
    except ValidationError as error:
        raise FormatError(f"{path} has settings that this release does not know. Upgrade Tropism. {error}") from error
    if max_items is not None and settings.max_items != 0:
        settings = settings.model_copy(update={"max_items": max_items})
    with Draws(0), as_saved(path, UsageError, **modules):  # initial weights must not use up the caller's random numbers
        policy = Policy(
            *both_spaces, settings, squash=tree["squash"], encoder=modules["encoder"], network=modules["network"]
        )
    try:
        with as_saved(path, UsageError, **modules):
            load_weights(policy, tree["weights"])
    except RuntimeError as error:
        raise UsageError(f"The weights in {path} do not fit the modules given. {error}") from error
    policy.notes, policy._read_from = tree["notes"], Path(path).resolve().parent
    return policy.cpu().eval()
