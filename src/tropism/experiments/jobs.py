"""One run of a comparison: trained or resumed in its folder, then scored. On Ray, the folder travels with it."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from tropism.errors import RunError, TropismError, UsageError
from tropism.experiments.results import Score, differences, recipe
from tropism.experiments.workers import Workers
from tropism.runs import api
from tropism.runs.config import Config
from tropism.runs.folder import Claim
from tropism.runs.layout import CONFIG, LOCK
from tropism.runs.plan import MOVABLE

Files = dict[Path, bytes]


@dataclass(frozen=True)
class Job:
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


def do(jobs: Iterable[Job], workers: Workers) -> Iterator[tuple[Job, Score | TropismError]]:
    if not workers.remote:
        yield from workers.results(_train, jobs)
        return
    for job, result in workers.results(_train_elsewhere, (replace(job, files=_read(job.folder)) for job in jobs)):
        job.check_claim()
        yield job, result if isinstance(result, TropismError) else _bring_home(job.folder, *result)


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
    score = Score(api.evaluate(run.policy, job.folder, job.episodes, job.seed).mean_return, job.episodes, run.steps)
    job.check_claim()
    score.write(job.folder)
    return score


def _train_elsewhere(job: Job) -> tuple[Score, Files]:
    with tempfile.TemporaryDirectory(prefix="tropism-") as name:
        _write(Path(name), job.files)
        return _train(replace(job, folder=Path(name), claim=None)), _read(Path(name))


def _bring_home(folder: Path, score: Score, files: Files) -> Score | TropismError:
    """The folder takes its new contents all at once, so that an interruption cannot leave half a run in it."""
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        _write(partial, files)
        shutil.rmtree(folder, ignore_errors=True)
        partial.replace(folder)
    except OSError as error:
        return RunError(f"Could not write {folder}: {error}.")
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return score


def _read(folder: Path) -> Files:
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != LOCK)
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def _write(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
