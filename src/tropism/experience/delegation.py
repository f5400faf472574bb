"""Hands a whole rollout to workers, and puts their shares together as one process would have made it."""

from typing import cast

import numpy as np

from tropism.envs.backends.share import Crew, Order, Role
from tropism.envs.batch import Batch
from tropism.envs.journal import Journal
from tropism.envs.stepping import Endings, Stepper, Tape
from tropism.errors import RunError
from tropism.fused import Player
from tropism.seeding import episode_seeds
from tropism.workers.process import pack


class Delegation:
    def __init__(self, stepper: Stepper, categories: dict[str, list[tuple[int, int]]]) -> None:
        self._stepper, self._categories = stepper, categories
        self._journal = cast(Journal, stepper.batch)
        self._crew = cast(Crew, self._journal.batch)
        self._player: Player | None = None

    @staticmethod
    def suits(batch: Batch) -> bool:
        return isinstance(batch, Journal) and hasattr(batch.batch, "roll_out")

    def fill(self, tape: Tape, player: Player, noise: np.ndarray) -> list[Endings]:
        """What `Stepper.fill` does with `player` acting."""
        stepper, ongoing = self._stepper, self._stepper.ongoing
        if player is not self._player:
            player(*tape.seen(0), noise[0])  # compiles its kernels here, so that the workers all find them on disk
            self._player, self._role = player, pack(Role(player.design, stepper.actions, self._categories))
        outcomes = self._crew.roll_out(self._role, Order(player.weights, player.statistics, ongoing, noise), tape)
        for run, outcome in zip(self._crew.runs, outcomes):
            for ours, theirs in zip(ongoing.part(slice(run.start, run.stop))[1:], outcome.ongoing[1:]):
                ours[:] = theirs
            if outcome.unfit:
                stepper.check(*outcome.unfit, ongoing.lengths)
                raise RunError(f"Environments {outcome.unfit[2].tolist()} gave a value that cannot be acted on.")
        self._record(tape)
        # The sort is stable and the shares are in order, so this is by step and then by slot.
        return sorted((endings for outcome in outcomes for endings in outcome.endings), key=lambda endings: endings.t)

    def _record(self, tape: Tape) -> None:
        (key, begun, returns, lengths), raw = self._stepper.ongoing, tape.last_action[1:]
        actions = self._stepper.actions.decode(raw.reshape(-1, raw.shape[2]))
        actions = actions.reshape(*raw.shape[:2], *actions.shape[1:])
        seeds = episode_seeds(key, np.arange(len(begun)), begun - 1)
        self._journal.catch_up(actions, seeds, lengths, returns, tape.seen(-1)[0])
