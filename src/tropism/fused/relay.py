"""Runs `kernels/relay.py` over one rollout's minibatches."""

from concurrent.futures import Executor, Future

import numpy as np

from tropism.kernels import relay
from tropism.kernels.relay import COUNT, OVER, STATE, Job


class Relay:
    """With a thread to be the `partner`, that thread watches for work until `close`."""

    def __init__(self, job: Job, partner: Executor | None) -> None:
        self._job = job
        self._partner: Future | None = partner.submit(self._watch) if partner else None

    def _watch(self) -> None:
        try:
            relay.take_part(self._job, False, 0.0)
        finally:
            self._job.signals[STATE] = OVER

    def gradient(self, rows: np.ndarray, clip: float) -> np.ndarray:
        """Add the gradient on some rows, and give its report."""
        job = self._job
        job.rows[: len(rows)], job.signals[COUNT] = rows, len(rows)
        relay.take_part(job, True, clip)
        if self._partner and job.signals[STATE] == OVER:
            self._partner.result()  # raises what stopped it
        return np.add(*job.reports)

    def close(self) -> None:
        """It does not wait: nothing more is posted, and on a busy machine the partner may be long in noticing."""
        self._job.signals[STATE] = OVER
        if self._partner:
            self._partner.cancel()
