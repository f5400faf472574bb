"""The steps that kinematics and rates share, so that a test can read a format with no task in mind."""

from tropism.muscles.recordings.preparing import averaged, check_channels, prepared
from tropism.muscles.recordings.reading import Layout, Reading
from tropism.muscles.recordings.sources import described, gather


def read_series(source, rate=None):
    reading, where = Reading(), described(source)
    found = prepared(gather(source, Layout(reading, rate is None)), rate, reading, where)
    check_channels(found, where)
    return averaged(found, reading.periodic)
