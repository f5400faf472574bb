from contextlib import nullcontext

import pytest

from tropism.errors import TropismError
from tropism.experiments.workers import Placement


class Inline:
    """Stands in for worker processes, which take seconds to start. `before` sees each item first."""

    def __init__(self):
        self.remote, self.items, self.before = False, [], lambda item: None

    def results(self, function, items):
        for item in items:
            self.items.append(item)
            try:
                self.before(item)
                result = function(item)
            except TropismError as error:
                result = error
            yield item, result


@pytest.fixture
def inline(monkeypatch):
    workers = Inline()
    monkeypatch.setattr(Placement, "open", lambda *_: nullcontext(workers))
    return workers
