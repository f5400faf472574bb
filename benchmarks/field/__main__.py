"""PPO's defaults on other people's tasks, beside Stable-Baselines3's. It rewrites those tables of docs/benchmarks.md.

It skips the runs that results.json has, so it can be stopped and started again, and several copies can share the work.
After a change to Tropism, delete the lines that begin with "tropism": the peer's results are kept.
"""

from benchmarks import long_runs
from benchmarks.field import page
from benchmarks.field.tasks import FIELDS, LIBRARIES, SEEDS

ledger = long_runs.Ledger("benchmarks.field", long_runs.options(__doc__))
for field in FIELDS:
    for library in LIBRARIES:
        ledger.fill(f"{library} {field.task}", SEEDS, "field")
page.write(ledger.read())
