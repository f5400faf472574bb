"""The names of the files in a run's folder."""

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
EVENTS = "events.out.tfevents.tropism"
POLICY = "policy.safetensors"
BEST = "best.safetensors"
CHECKPOINT = "checkpoint.safetensors"
SNAPSHOTS = "snapshots"
LOCK = ".lock"
SCORE = "score.json"  # in a run of `compare`
CHOOSING = "choosing"  # the trials of `auto`, until it has chosen
