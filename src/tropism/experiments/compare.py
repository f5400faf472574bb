"""Algorithms, or files of settings, against one another over several seeds."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tropism.errors import RunError, TropismError, UsageError
from tropism.experiments.report import write_report
from tropism.experiments.results import Result, RunGroup, Score, differences, recipe
from tropism.experiments.tables import Standings, Table
from tropism.experiments.workers import Placement, Workers
from tropism.learners.registry import LEARNERS, find_learner, name_of
from tropism.runs import api
from tropism.runs.config import Config, ConfigFile, Objects
from tropism.runs.folder import Claim, Folder
from tropism.runs.layout import CONFIG, LOCK, METRICS
from tropism.runs.plan import MOVABLE, plan_new
from tropism.runs.run import Run
from tropism.runs.saved import refuse_code_from

PAGE = "report.html"
Files = dict[Path, bytes]


@dataclass(frozen=True)
class Job:
    """One run: trained or resumed in its folder, then scored. On Ray, the folder travels with it."""

    name: str
    config: Config
    folder: Path
    episodes: int
    files: Files = field(default_factory=dict)  # what the folder holds so far, for a worker that cannot see it
    claim: Claim | None = None  # on the experiment's folder, which holds this run's

    def check_claim(self) -> None:
        if self.claim:
            self.claim.check()

    @property
    def seed(self) -> int:
        return self.config.settings.seed

    def is_done(self) -> bool:
        """Whether the folder holds this run and its score. One that holds any other run is refused."""
        if not (self.folder / CONFIG).is_file():
            return False
        before = Config.read(self.folder / CONFIG, self.config.algo)
        seeds = {"seed": before.settings.seed}, {"seed": self.seed}
        if changed := differences(recipe(before) | seeds[0], recipe(self.config) | seeds[1]):
            raise UsageError(
                f"{self.folder} holds a run with {changed}. Give the same settings or another --out, or delete it."
            )
        score = Score.read(self.folder)
        return score is not None and score.episodes == self.episodes


@dataclass(frozen=True)
class Comparison:
    groups: list[RunGroup]  # of the runs that finished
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
) -> Comparison:
    """Each entry is an algorithm, or a YAML file that names one. What `out` already holds is not done again."""
    placement, given = Placement.split({"seed": 0, **given})
    configs = _configs(env, entries, given, config)
    for each in configs.values():
        check_buildable(each, placement)
    with locked_folder(out) as claim:
        jobs = plan_jobs(configs, claim.path, seeds, episodes, claim)
        with placement.open(len(jobs)) as workers:
            comparison = complete(jobs, workers)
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


def check_buildable(config: Config, placement: Placement) -> None:
    """Build the learner, so that one that cannot take the task is refused before any work."""
    if not placement.ray:  # a cluster may have devices and memory that this machine lacks
        Run(config.algo, config.env, **dict(config.settings.model_copy(update={"snapshots": False}))).close()


def plan_jobs(configs: Mapping[str, Config], out: Path, seeds: int, episodes: int, claim: Claim) -> list[Job]:
    """Seed by seed, so that a comparison that is cut short is still a fair one."""
    jobs = []
    for offset in range(seeds):
        for name, config in configs.items():
            seed = config.settings.seed + offset
            seeded = replace(config, settings=config.settings.model_copy(update={"seed": seed}))
            jobs.append(Job(name, seeded, out / name / f"seed-{seed}", episodes, claim=claim))
    return jobs


def complete(jobs: Sequence[Job], workers: Workers) -> Comparison:
    """Do the jobs that are not done yet."""
    left, failures = [job for job in jobs if not job.is_done()], {}
    done = len(jobs) - len(left)
    print(f"{len(jobs)} runs" + (f", of which {done} are done already." if done else "."), flush=True)
    for number, (job, result) in enumerate(_run_jobs(left, workers) if left else (), done + 1):
        job.check_claim()
        if isinstance(result, TropismError):
            failures[job.name, job.seed] = outcome = str(result)
        else:
            outcome = f"return {result.mean_return:.5g} after {result.steps:,} steps"
        print(f"[{number}/{len(jobs)}] {job.name}, seed {job.seed}: {outcome}", flush=True)
    runs: dict[str, list[Result]] = {}
    for job in jobs:
        if (job.name, job.seed) not in failures:
            runs.setdefault(job.name, []).append(Result(job.folder))
    groups = [RunGroup(name, found) for name, found in runs.items()]
    return Comparison(groups, dict(sorted(failures.items())), Standings(groups))


@contextmanager
def locked_folder(out: Path) -> Iterator[Claim]:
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


def _configs(env: str, entries: Sequence[str], given: Mapping[str, Any], config: Path | None) -> dict[str, Config]:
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


def _run_jobs(jobs: Iterable[Job], workers: Workers) -> Iterator[tuple[Job, Score | TropismError]]:
    if not workers.remote:
        yield from workers.results(_train, jobs)
        return
    for job, result in workers.results(_train_elsewhere, (replace(job, files=_read_files(job.folder)) for job in jobs)):
        job.check_claim()
        yield job, result if isinstance(result, TropismError) else _replace_folder(job.folder, *result)


def _train(job: Job) -> Score:
    settings = dict(job.config.settings)
    job.check_claim()
    if (job.folder / CONFIG).is_file():
        run = api.resume(job.folder, algo=job.config.algo, **{name: settings[name] for name in MOVABLE})
    else:
        run = api.train(job.config.algo, job.config.env, out=job.folder, **settings)
    job.check_claim()
    if run.out != job.folder:
        raise RunError(f"{job.folder} was moved to {run.out} while in use. Move it back to have it scored.")
    score = Score(
        api.evaluate(run.policies or run.policy, job.folder, job.episodes, job.seed).mean_return,
        job.episodes,
        run.steps,
    )
    job.check_claim()
    score.write(job.folder)
    return score


def _train_elsewhere(job: Job) -> tuple[Score, Files]:
    with tempfile.TemporaryDirectory(prefix="tropism-") as name:
        _write_files(Path(name), job.files)
        return _train(replace(job, folder=Path(name), claim=None)), _read_files(Path(name))


def _replace_folder(folder: Path, score: Score, files: Files) -> Score | TropismError:
    """The folder takes its new contents all at once, so that an interruption cannot leave half a run in it."""
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        _write_files(partial, files)
        shutil.rmtree(folder, ignore_errors=True)
        partial.replace(folder)
    except OSError as error:
        return RunError(f"Could not write {folder}: {error}.")
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return score


def _read_files(folder: Path) -> Files:
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != LOCK)
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def _write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
