"""`tropism check`."""

import argparse
import warnings
from statistics import fmean
from typing import Any

from tropism.cli import flags
from tropism.errors import UsageError
from tropism.learners.registry import LEARNERS


def check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help="a Gymnasium id, module:Id, or a game's id")
    parser.add_argument("--steps", type=flags.count, default=5000, metavar="N", help="random steps to take (5000)")
    parser.add_argument("--seed", type=flags.natural, default=0, metavar="S", help="chooses episodes and actions (0)")
    parser.epilog = (
        "It also takes --env-arg KEY=VALUE, --max-episode-steps N and the pixel settings, as train does. "
        "With --device cuda, it tries a compiled environment there."
    )
    flags.accept_settings(parser)


def run_check(args: argparse.Namespace) -> int:
    from tropism.envs.check import Finding, check
    from tropism.envs.on_gpu import steps_on_gpu, suited_device
    from tropism.runs.opponents import make_task
    from tropism.runs.validation import validate_common

    try:
        task = make_task(args.env, validate_common(args.settings))
    except UsageError as error:
        if notes := getattr(error, "__notes__", None):  # what a muscle task had read before it gave up
            print(args.env, *notes, "", sep="\n", flush=True)
        raise
    tries_gpu = task.settings.device != "cpu" and _is_a_gpu(task.settings.device) and steps_on_gpu(task)
    diagnosis = check(task, args.steps, args.seed, must_share="share_policy" in args.settings)
    errors = sum(finding.level == "error" for finding in diagnosis.findings)
    ended = [episode.rewards for episode in diagnosis.episodes if episode.ended]
    play = f"{sum(len(episode.rewards) for episode in diagnosis.episodes):,} steps, {len(ended):,} whole episodes"
    if ended:
        play += f", mean return {fmean(map(sum, ended)):.4g}, mean length {fmean(map(len, ended)):.4g}"
    facts = {
        **diagnosis.summary,
        "observations": task.observation_space,
        "actions": task.action_space,
        "action masks": "yes" if diagnosis.masked else "none",
        "time limit": f"{task.max_episode_steps:,} steps" if task.max_episode_steps else "none",
        "random play": play,
    }
    if diagnosis.steps_per_second:
        facts["speed"] = f"{diagnosis.steps_per_second:,.0f} steps a second, for one environment in Python"
    if task.settings.backend == "auto" and (compiled := task.local().backend) != "sync":
        facts["backend"] = f"{compiled}, which training uses in place of Python"
    if not errors:
        refusal = _refusal_by_gpu(args.env, args.settings) if tries_gpu else None
        facts["device"] = suited_device(task, compiles=not refusal if tries_gpu else None)
        diagnosis.findings.extend([Finding("warning", refusal)] if refusal else [])
    fit = [algo for algo in LEARNERS if algo not in diagnosis.unfit and algo != "bc"]  # it needs data as well
    unfit = {reason: [k for k, its in diagnosis.unfit.items() if its == reason] for reason in diagnosis.unfit.values()}
    facts["learners"] = ", ".join(fit) + "".join(f" (not {', '.join(algos)}: {why})" for why, algos in unfit.items())
    print(task.name)
    for name, fact in facts.items():
        print(f"  {name:14}{' '.join(str(fact).split())}")
    print()
    for finding in diagnosis.findings:
        print(f"{finding.level}: {finding.text}")
    if errors:
        print(f"Fix {'this error' if errors == 1 else f'these {errors} errors'} before training.")
    else:
        print("Nothing here stops it from training." if diagnosis.findings else "No problems found.")
    return 1 if errors else 0


def _is_a_gpu(name: str) -> bool:
    """It refuses a device that is not here."""
    from tropism.devices import is_gpu
    from tropism.runs.isolation import find_device

    return is_gpu(find_device(name))


def _refusal_by_gpu(env: str, settings: dict[str, Any]) -> str | None:
    """Why the GPU will not step it, if one rollout there shows a reason."""
    from tropism.runs.run import Run

    small: dict[str, Any] = {"num_envs": 8, "rollout_steps": 32, "epochs": 1, "hidden": (8,), "eval_every": 0}
    with warnings.catch_warnings(action="ignore"), Run("ppo", env, **settings | small) as run:
        next(run)
        return run._agent.learner.collector.gpu_refusal  # type: ignore[attr-defined]
