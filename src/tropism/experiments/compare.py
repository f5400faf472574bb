"""Algorithms, or files of settings, against one another over several seeds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tropism.errors import TropismError, UsageError
from tropism.experiments.jobs import Job, do
from tropism.experiments.report import write_report
from tropism.experiments.results import Cohort, Result
from tropism.experiments.tables import Standings, Table
from tropism.experiments.workers import Placement, Workers
from tropism.learners.registry import LEARNERS, find_learner, name_of
from tropism.runs.agent import Objects
from tropism.runs.config import Config, ConfigFile
from tropism.runs.folder import Claim, Folder
from tropism.runs.layout import CONFIG, METRICS
from tropism.runs.plan import plan_new
from tropism.runs.run import Run
from tropism.runs.saved import refuse_code_from

PAGE = "report.html"

Say = Callable[[str], None]


@dataclass(frozen=True)
class Contest:
    groups: list[Cohort]  # of the runs that finished
    failures: dict[tuple[str, int], str]  # by name and seed
    standings: Standings

    def write(self, out: Path, clips: bool, preface: Sequence[tuple[str, Table]] = ()) -> None:
        """The CSV files, and the page if any run finished."""
        self.standings.write_csv(out, self.failures)
        if self.failures:
            rows = [(error.partition("\n")[0], name, str(seed)) for (name, seed), error in self.failures.items()]
            note = "These runs are left out of every figure, which flatters the algorithms that they belong to."
            preface = [*preface, ("Failed runs", Table(["", "name", "seed"], rows, note))]
        if self.groups:
            write_report(self.groups, out / PAGE, clips=clips, preface=preface)


def compare(
    env: str,
    entries: Sequence[str],
    out: Path,
    given: Mapping[str, Any],
    *,
    seeds: int,
    episodes: int,
    config: Path | None = None,
    clips: bool = True,
    say: Say = print,
) -> Contest:
    """Each entry is an algorithm, or a YAML file that names one. What `out` already holds is not done again."""
    placement, given = Placement.split({"seed": 0, **given})
    contenders = _contenders(env, entries, given, config)
    for contender in contenders.values():
        try_out(contender, placement)
    with holding(out) as claim:
        jobs = plan_jobs(contenders, claim.path, seeds, episodes, claim)
        with placement.open(len(jobs)) as workers:
            comparison = complete(jobs, workers, say)
        claim.check()
        comparison.write(claim.path, clips)
    return comparison


def settle(algo: str, env: str, given: Mapping[str, Any], file: Path | None) -> Config:
    """Every setting of a run, with presets applied."""
    config = plan_new(algo, env, given, file, Objects()).config
    if config.settings.backend == "ray":
        raise UsageError(f"{file} has backend: ray. Give --backend ray to spread the runs, or --backend auto.")
    config.text()  # refuses what could not be saved
    return config


def try_out(config: Config, placement: Placement) -> None:
    """Build the learner, so that one that cannot take the task is refused before any work."""
    if not placement.ray:  # a cluster may have devices and memory that this machine lacks
        Run(config.algo, config.env, **dict(config.settings.model_copy(update={"snapshots": False}))).close()


def plan_jobs(contenders: Mapping[str, Config], out: Path, seeds: int, episodes: int, claim: Claim) -> list[Job]:
    """Seed by seed, so that a comparison that is cut short is still a fair one."""
    jobs = []
    for offset in range(seeds):
        for name, config in contenders.items():
            seed = config.settings.seed + offset
            seeded = replace(config, settings=config.settings.model_copy(update={"seed": seed}))
            jobs.append(Job(name, seeded, out / name / f"seed-{seed}", episodes, claim=claim))
    return jobs


def complete(jobs: Sequence[Job], workers: Workers, say: Say) -> Contest:
    """Do the jobs that are not done yet."""
    left, failures = [job for job in jobs if not job.is_done()], {}
    done = len(jobs) - len(left)
    say(f"{len(jobs)} runs" + (f", of which {done} are done already." if done else "."))
    for number, (job, result) in enumerate(do(left, workers) if left else (), done + 1):
        job.check_claim()
        if isinstance(result, TropismError):
            failures[job.name, job.seed] = outcome = str(result)
        else:
            outcome = f"return {result.mean_return:.5g} after {result.steps:,} steps"
        say(f"[{number}/{len(jobs)}] {job.name}, seed {job.seed}: {outcome}")
    runs: dict[str, list[Result]] = {}
    for job in jobs:
        if (job.name, job.seed) not in failures:
            runs.setdefault(job.name, []).append(Result(job.folder))
    groups = [Cohort(name, found) for name, found in runs.items()]
    return Contest(groups, dict(sorted(failures.items())), Standings(groups))


@contextmanager
def holding(out: Path) -> Iterator[Claim]:
    """Make an experiment's folder, and keep other processes out of it. Check the claim before writing there."""
    folder = Folder(out)
    if (folder.path / CONFIG).exists():
        raise UsageError(f"{out} holds a single run. Choose another --out.")
    folder.make()
    claim = folder.lock()
    try:
        yield claim
    finally:
        folder.release()


def _contenders(env: str, entries: Sequence[str], given: Mapping[str, Any], config: Path | None) -> dict[str, Config]:
    """A setting goes to the algorithms that have it. One that none has goes to all, to be refused by name."""
    named: dict[str, tuple[str, Path | None]] = {}
    for entry in entries:
        file: Path | None
        if entry.endswith((".yaml", ".yml")):
            name, algo, file = _read_entry(Path(entry))
        else:
            name, algo, file = name_of(entry).rpartition(":")[2], entry, config
        if name in named:
            raise UsageError(f"Two of --algos would both be called {name!r}. Leave one out, or rename its file.")
        named[name] = algo, file
    fields = {algo: find_learner(algo).Settings.model_fields for algo, _ in named.values()}
    known = set().union(*fields.values())
    return {
        name: settle(algo, env, {n: v for n, v in given.items() if n in fields[algo] or n not in known}, file)
        for name, (algo, file) in named.items()
    }


def _read_entry(path: Path) -> tuple[str, str, Path]:
    """A run's config.yaml and a search's best.yaml are called after their folders."""
    algo = ConfigFile.read(path.expanduser()).header.get("algo")
    if not isinstance(algo, str):
        raise UsageError(f"{path} must say what it is for: add a line `algo:` with one of {', '.join(LEARNERS)}.")
    if (path.expanduser().parent / METRICS).exists():  # it is a run's own config
        refuse_code_from(path.expanduser().parent, algo)
    return path.resolve().parent.name if path.stem in ("config", "best") else path.stem, algo, path
