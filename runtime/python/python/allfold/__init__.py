"""Reductions and other collectives across GPUs of any vendor."""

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
from allfold._native import Group, __version__

__all__ = [
    "AbortedError",
    "ConfigError",
    "DeviceError",
    "Error",
    "Group",
    "InvalidError",
    "MismatchError",
    "OtherError",
    "OutOfMemoryError",
    "RankLostError",
    "TimeoutError",
    "__version__",
]
