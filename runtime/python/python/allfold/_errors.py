"""The exceptions. They are written in Python because a native class can have only one base."""

import builtins


class Error(RuntimeError):
    """The base of allfold's exceptions. Its message names the ranks and values involved."""


class ConfigError(Error, ValueError):
    """The group can't be built as asked. For example, a named device does not exist."""


class InvalidError(Error, ValueError):
    """An argument is wrong on some rank. Arrays are untouched and the group stays usable."""


class MismatchError(Error, ValueError):
    """The ranks' calls disagree. Arrays are untouched and the group stays usable."""


class OutOfMemoryError(Error, MemoryError):
    """Memory could not be allocated. Arrays are untouched and the group stays usable."""


class TimeoutError(Error, builtins.TimeoutError):
    """A wait passed its deadline. If it was for a call, the group has ended."""


class RankLostError(Error):
    """A rank failed or left while others were waiting for it. The group has ended."""


class AbortedError(Error):
    """The group was aborted, interrupted or closed."""


class DeviceError(Error):
    """A device or its driver failed. If that was during a call, the group has ended."""


class OtherError(Error):
    """The program's own code failed within allfold, such as a transport that it supplied."""


# Tracebacks show the names that programs use.
for _class in (Error, *Error.__subclasses__()):
    _class.__module__ = "allfold"
