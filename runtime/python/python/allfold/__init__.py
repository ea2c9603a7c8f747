"""Reductions and other collectives across GPUs of any vendor.

A `Group` has a `Rank` for each device, in one process or in all that a launcher has started.
Results have the same bits on every device, and a mistake is an `Error` on every rank, never a hang.

>>> import allfold, numpy as np
>>> xs = [np.full(3, 1.0), np.full(3, 2.0)]
>>> with allfold.Group(devices="cpu", ranks=2) as group:
...     reports = group.run(lambda rank: rank.all_reduce(xs[rank.index], "sum"))
>>> xs[0]
array([3., 3., 3.])
"""

from allfold._errors import (
    AbortedError,
    ConfigError,
    DeviceError,
    Error,
    InvalidError,
    MismatchError,
    OtherError,
    OutOfMemoryError,
    RankLostError,
    TimeoutError,
)
from allfold._native import (
    Buffer,
    Calls,
    DeviceInfo,
    Group,
    Kernel,
    LinkInfo,
    OnDevices,
    Pending,
    Rank,
    RankCalls,
    Report,
    Scope,
    Sharded,
    Survivors,
    Values,
    __version__,
    devices,
)
from allfold._results import Summary, Top

__all__ = [
    "AbortedError",
    "Buffer",
    "Calls",
    "ConfigError",
    "DeviceError",
    "DeviceInfo",
    "Error",
    "Group",
    "InvalidError",
    "Kernel",
    "LinkInfo",
    "MismatchError",
    "OnDevices",
    "OtherError",
    "OutOfMemoryError",
    "Pending",
    "Rank",
    "RankCalls",
    "RankLostError",
    "Report",
    "Scope",
    "Sharded",
    "Summary",
    "Survivors",
    "TimeoutError",
    "Top",
    "Values",
    "__version__",
    "devices",
]
