"""`auto` beside the RL Zoo's best, and beside learners chosen by hand. It rewrites those tables of docs/benchmarks.md.

It skips the runs that results.json has, so it can be stopped and started again, and several copies can share the work.
"""

from statistics import median

from benchmarks import long_runs
from benchmarks.auto.tasks import UNSEEN, ZOO
from benchmarks.speed.tables import figure, table


def middle(runs: dict, what: str) -> float:
    return median(run[what] for run in runs.values())


def cells(runs: dict, mark: float) -> list[str]:
    """What was chosen, each seed's score, and how far the median has come from random play towards the mark."""
    share = (middle(runs, "score") - middle(runs, "random")) / (mark - middle(runs, "random"))
    chosen = "; ".join(dict.fromkeys(f"`{run['chose']}`" for run in runs.values()))
    scores = ", ".join(figure(run["score"]) for run in runs.values())
    return [chosen, scores, f"{share:.1%}", f"{middle(runs, 'cpu_minutes'):.1f}"]


def zoo(results: long_runs.Results) -> str:
    rows = []
    for task in ZOO:
        runs = results.get(f"{task.env} auto")
        found = cells(runs, task.best) if runs else ["not run", "", "", ""]
        rows.append([task.env, figure(task.steps), f"{figure(task.best)}, {task.by}", *found])
    return table(["task", "steps", "the Zoo's best", "chosen", "by seed", "share", "CPU minutes"], rows)


def unseen(results: long_runs.Results) -> str:
    rows = []
    for task in UNSEEN:
        runs, *others = (results.get(f"{task.env} {learner}") for learner in ("auto", *task.by_hand))
        found = ["not run", "", "", "", ""]
        if runs and all(others):
            best, learner = max(zip((middle(each, "score") for each in others), task.by_hand))
            found = [f"{figure(best)}, `{learner}`", *cells(runs, best)]
        rows.append([task.env.rpartition(":")[2], figure(task.steps), *found])
    return table(["task", "steps", "best by hand", "chosen", "by seed", "share", "CPU minutes"], rows)


ledger = long_runs.Ledger("benchmarks.auto", long_runs.options(__doc__))
for task in ZOO:
    ledger.fill(f"{task.env} auto", task.seeds, None)
for other in UNSEEN:
    for learner in ("auto", *other.by_hand):
        ledger.fill(f"{other.env} {learner}", other.seeds, "field")
long_runs.write_tables("auto", {"zoo": zoo(ledger.read()), "unseen": unseen(ledger.read())})
