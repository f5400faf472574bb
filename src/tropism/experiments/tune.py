"""A search for good settings, and then a fair test of its winner against the settings that it began from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tropism import storage
from tropism.errors import RunError, TropismError, UsageError
from tropism.experiments.compare import Comparison, check_buildable, complete, locked_folder, plan_jobs, settle
from tropism.experiments.results import recipe
from tropism.experiments.space import read_space
from tropism.experiments.study import Outcome, Study, Trial, open_study
from tropism.experiments.tables import Table
from tropism.experiments.workers import Placement, Workers
from tropism.runs import yaml_file
from tropism.runs.config import Config
from tropism.runs.folder import Claim
from tropism.runs.validation import validate

STUDY = "study.db"
WINNER = "best.yaml"
UNTUNED = "untuned"

_EVALUATIONS = 10
_LEADERS = 7


@dataclass(frozen=True)
class Tuning:
    winner: str  # its name in the re-check
    params: dict[str, Any]
    recheck: Comparison


def tune(
    algo: str,
    env: str,
    out: Path,
    given: Mapping[str, Any],
    *,
    trials: int,
    seeds: int,
    episodes: int,
    config: Path | None = None,
    space: Path | None = None,
    clips: bool = True,
) -> Tuning:
    """Bring the study in `out` up to `trials` trials, then train its winner on `seeds` seeds that no trial had."""
    placement, inner = Placement.split(given)
    base = _on_one_schedule(settle(algo, env, inner, config))
    distributions = read_space(base, space, given.keys())
    check_buildable(base, placement)
    with locked_folder(out) as claim, open_study(claim.path / STUDY, base, distributions) as study:
        with placement.open(max(trials, 2 * seeds)) as workers:
            _search(study, trials, workers, claim)
            best = _winner(study, out)
            name, tuned = f"trial-{best.number}", _changed(base, best.params)
            _write_winner(claim.path / WINNER, tuned, best)
            print(f"Trial {best.number} won. Training it on fresh seeds, beside the untuned settings.", flush=True)
            jobs = plan_jobs({name: tuned, UNTUNED: base}, claim.path / "recheck", seeds, episodes, claim)
            recheck = complete(jobs, workers)
        claim.check()
        recheck.write(claim.path, clips, [("The search", _leaders(study))])
    return Tuning(name, best.params, recheck)


def describe(params: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={_short(value)}" for name, value in params.items())


def _short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _changed(config: Config, changes: Mapping[str, Any]) -> Config:
    return replace(config, settings=validate(config.algo, dict(config.settings) | dict(changes)))


def _on_one_schedule(config: Config) -> Config:
    """Trials are judged against one another step for step, so all must evaluate at the same steps."""
    settings = config.settings
    if settings.eval_every == 0:
        raise UsageError("Trials are scored by evaluation, which eval_every=0 turns off.")
    if settings.snapshots:
        raise UsageError("Trials have no folders to keep snapshots in. Leave snapshots out.")
    return _changed(config, {"eval_every": settings.eval_every or max(settings.steps // _EVALUATIONS, 1)})


def _search(study: Study, trials: int, workers: Workers, claim: Claim) -> None:
    done = len(study.ended())
    print(f"{trials} trials" + (f", and the study has {done} already." if done else "."), flush=True)
    for count, (trial, outcome) in enumerate(workers.results(Trial.train, study.ask(trials)), done + 1):
        claim.check()
        study.tell(trial, outcome)
        line = f"trial {trial.number} ({describe(trial.params)}): {_summary(outcome)}"
        print(f"[{count}/{max(count, trials)}] {line}", flush=True)
        claim.check()


def _summary(outcome: Outcome | TropismError) -> str:
    if isinstance(outcome, TropismError):
        return str(outcome)
    return f"return {outcome.score:.5g}" + (f", pruned at {max(outcome.evaluations):,} steps" if outcome.pruned else "")


def _winner(study: Study, out: Path) -> Any:
    if ranking := study.ranking():
        return ranking[0]
    raise RunError(
        f"Every trial in {out / STUDY} failed. Once that is mended, ask for more --trials, or give another --out. "
        f"The last one: {study.ended()[-1].user_attrs.get('error')}"
    )


def _write_winner(path: Path, tuned: Config, trial: Any) -> None:
    """What the search chose comes first. The rest follows, so that a later change to a preset cannot alter it."""
    values = {name: list(value) if isinstance(value, tuple) else value for name, value in recipe(tuned).items()}
    header = {"format": storage.FORMAT, "algo": values.pop("algo"), "env": values.pop("env")}
    found = {name: values.pop(name) for name in trial.params}
    parts = [f"# For --config. Found by `tropism tune`, in trial {trial.number}.\n", yaml_file.dump(header | found)]
    storage.write_text(path, "".join([*parts, "\n# The same in every trial.\n", yaml_file.dump(values)]))


def _leaders(study: Study) -> Table:
    leaders, states = study.ranking()[:_LEADERS], [trial.state.name for trial in study.ended()]
    rows = [["return", *(f"{trial.value:.5g}" for trial in leaders)]]
    rows += [[name, *(_short(trial.params[name]) for trial in leaders)] for name in leaders[0].params]
    note = (
        f"The best of {len(states)} trials, of which {states.count('PRUNED')} were pruned and {states.count('FAIL')} "
        "failed. Each had one seed and was picked for its return, so trust the scores on fresh seeds below."
    )
    return Table(["", *(f"trial-{trial.number}" for trial in leaders)], rows, note)
