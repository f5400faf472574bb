"""Which rows of a lookup's table may have a gradient. Backward passes set these bits, and `FlatAdam` clears them."""

from weakref import WeakKeyDictionary

import numpy as np

from tropism.kernels.lookup import no_marks
from tropism.nets.lookup import Lookup

_marks: WeakKeyDictionary[Lookup, np.ndarray] = WeakKeyDictionary()


def marks_of(lookup: Lookup) -> np.ndarray:
    """The same array for every caller. Whoever gives a kernel its address must hold on to it."""
    if lookup not in _marks:
        marks = _marks[lookup] = no_marks(len(lookup.table))
        every_row = np.iinfo(marks.dtype).max  # autograd does not say which rows it has added to
        if lookup.table.requires_grad:
            lookup.table.register_post_accumulate_grad_hook(lambda _: marks.fill(every_row))
    return _marks[lookup]
