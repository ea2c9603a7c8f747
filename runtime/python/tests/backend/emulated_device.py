"""An accelerator that allfold can't reach, in Python.

Its tensors have no address, and its new memory is dirty. Its streams run nothing until something
waits for them, so a missing wait gives wrong values every time. It borrows the name of PyTorch's
`meta` device, which exists in every build.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("meta")

# Each copy between the device and the host when it is queued: "down" or "up", and its bytes.
copies: list[tuple[str, int]] = []

_lock = threading.RLock()
_local = threading.local()


class Stream:
    def __init__(self, device: object = None) -> None:
        self._work: list[Callable[[], object] | None] = []
        self._done = 0

    def queue(self, work: Callable[[], object]) -> None:
        self._work.append(work)

    def run_until(self, end: int) -> None:
        with _lock, torch.inference_mode():
            while self._done < end:
                work, self._work[self._done] = self._work[self._done], None
                self._done += 1
                assert work is not None
                work()

    def record_event(self) -> "Event":
        return Event(self, len(self._work))

    def wait_event(self, event: "Event") -> None:
        self.queue(event.synchronize)


class Event:
    def __init__(self, stream: Stream, end: int) -> None:
        self._stream, self._end = stream, end

    def synchronize(self) -> None:
        self._stream.run_until(self._end)


_default = Stream()


def current_stream(device: object = None) -> Stream:
    return getattr(_local, "stream", _default)


@contextlib.contextmanager
def stream(new: Stream) -> Iterator[None]:
    old, _local.stream = current_stream(), new
    try:
        yield
    finally:
        _local.stream = old


class Emulated(torch.Tensor):
    memory: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, memory: torch.Tensor) -> "Emulated":
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, memory.shape, memory.stride(), dtype=memory.dtype, device=DEVICE
        )
        tensor.memory = memory
        return tensor

    def cpu(self, *_: object) -> torch.Tensor:  # type: ignore[override]
        current_stream().record_event().synchronize()
        return self.memory.clone()

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"Emulated({self.memory})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "device"}
        inner = tree_map(lambda it: it.memory if isinstance(it, cls) else it, args)
        if func.is_view or func is torch.ops.aten._unsafe_view.default:
            return tree_map(cls, func(*inner, **kwargs))
        if not func._schema.is_mutable:
            result = _dirty(func(*inner, **kwargs))
            current_stream().queue(lambda: result.copy_(func(*inner, **kwargs)))
            return cls(result)
        current_stream().queue(lambda: func(*inner, **kwargs))
        if any(type(it) is torch.Tensor for it in tree_leaves(args)):
            assert func is torch.ops.aten.copy_.default, f"{func} mixes two devices"
            copies.append(("up" if isinstance(args[0], cls) else "down", args[0].nbytes))
            if args[2:] != (True,):
                current_stream().record_event().synchronize()
        return args[0]


def _dirty(like: torch.Tensor) -> torch.Tensor:
    memory = torch.empty_like(like)
    memory.untyped_storage().fill_(1)
    return memory


def upload(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that gets its values when the current stream comes to that."""
    memory, values = _dirty(tensor), tensor.clone()
    current_stream().queue(lambda: memory.copy_(values))
    return Emulated(memory)


# PyTorch keeps each device's streams in a module of its name.
torch.meta = sys.modules[__name__]  # type: ignore[attr-defined]
