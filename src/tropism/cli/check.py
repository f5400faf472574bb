"""`tropism check`."""

import argparse
from statistics import fmean

from tropism.cli import flags
from tropism.errors import UsageError
from tropism.learners.registry import LEARNERS


def check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help="a Gymnasium id, module:Id, or a game's id")
    parser.add_argument("--steps", type=flags.count, default=5000, metavar="N", help="random steps to take (5000)")
    parser.add_argument("--seed", type=flags.natural, default=0, metavar="S", help="chooses episodes and actions (0)")
    parser.epilog = "It also takes --env-arg KEY=VALUE, --max-episode-steps N and the pixel settings, as train does."
    flags.accept_settings(parser)


def run_check(args: argparse.Namespace) -> int:
    from tropism.envs.check import check
    from tropism.envs.on_gpu import suited_device
    from tropism.runs.opponents import make_task
    from tropism.runs.validation import validate_common

    try:
        task = make_task(args.env, validate_common(args.settings))
    except UsageError as error:
        if notes := getattr(error, "__notes__", None):  # what a muscle task had read before it gave up
            print(args.env, *notes, "", sep="\n", flush=True)
        raise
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
        facts["device"] = suited_device(task)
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
