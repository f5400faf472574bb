"""How well sac and dqn learn on their defaults. It rewrites those tables of docs/benchmarks.md, and their chart.

All the cases together take many hours. It skips the runs that results.json has, and one that was stopped goes on from
its checkpoint. Several copies can share the work. Delete a run's entry to have it made again.
"""

from benchmarks import long_runs
from benchmarks.off_policy import page
from benchmarks.off_policy.cases import CASES

ledger = long_runs.Ledger("benchmarks.off_policy", long_runs.options(__doc__))
for case in CASES:
    ledger.fill(case.name, case.seeds, case.packages)
page.write(ledger.read())
