"""Chooses between two ways that give the same bits, by timing each now and then."""

_TRIAL_EVERY, _TRIAL_ROUNDS = 32, 3  # rounds


class Pace:
    """Whether sharing some work out pays. It costs time where the parts are small, or the cores are busy."""

    def __init__(self) -> None:
        self._seconds = {True: 0.0, False: 0.0}  # for a unit of work, lately, shared and not
        self._rounds, self._was_shared = 0, True

    def shares(self) -> bool:
        """In the next round."""
        self._rounds += 1
        period = 2 * _TRIAL_ROUNDS if self._rounds < _TRIAL_EVERY else _TRIAL_EVERY
        is_trial = self._rounds % period >= period - _TRIAL_ROUNDS
        return (self._seconds[True] <= self._seconds[False]) != is_trial

    def note(self, was_shared: bool, seconds: float) -> None:
        """The first round of each kind does not count, since it moves the numbers between the cores' caches."""
        if was_shared == self._was_shared:
            before = self._seconds[was_shared] or seconds
            self._seconds[was_shared] = (before + min(seconds, 1.5 * before)) / 2
        self._was_shared = was_shared
