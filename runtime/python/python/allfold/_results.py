"""The results that have several parts."""

from typing import Any, NamedTuple


class Summary(NamedTuple):
    """The statistics of one pass. Each has the bits of the reduction of its name."""

    sum: Any
    mean: Any
    var: Any
    std: Any
    min: Any
    max: Any


class Top(NamedTuple):
    """The best elements, the best first, and their indices along the axis."""

    values: Any
    indices: Any
