"""The handle that each call returns."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist

import allfold
from allfold.torch._request import Request
from allfold.torch._threads import WAITERS, Threads


class Pending(Protocol):
    """A call that has started."""

    def wait(self, patience: timedelta | None, stream: int | None) -> None: ...

    def done(self) -> bool: ...


class OnThread:
    """A call that one of our threads makes. When it ends, its results are there for any stream."""

    def __init__(
        self,
        job: concurrent.futures.Future[None],
        name: str,
        awaited: threading.Event | None = None,
    ) -> None:
        self._job, self._name, self._awaited = job, name, awaited

    def wait(self, patience: timedelta | None, stream: int | None) -> None:
        self._start_deadline()
        if patience and not concurrent.futures.wait([self._job], patience.total_seconds()).done:
            why = f"timed out after {patience.total_seconds():g}s: it has not ended"
            raise allfold.TimeoutError(f"{self._name} {why}")
        self._job.result()

    def done(self) -> bool:
        self._start_deadline()
        return self._job.done()

    def _start_deadline(self) -> None:
        if self._awaited:
            self._awaited.set()


class Work(dist.Work):
    """Stands for the calls of `requests`, of which those in `pending` may not have ended.

    `stream` gives the current stream of a CUDA rank. `watcher` waits on behalf of a future.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        pending: Sequence[Pending],
        stream: Callable[[], int | None],
        watcher: Threads,
    ) -> None:
        super().__init__()
        self.requests, self.pending = requests, pending
        self._stream, self._watcher = stream, watcher
        self._future: torch.futures.Future[Any] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """If `timeout` passes first, this raises and the call goes on. Zero is no timeout."""
        for call in self.pending:
            call.wait(timeout or None, self._stream())
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if not all(call.done() for call in self.pending):
            return False
        # A program that polls may never wait, and its stream must still see the result.
        self._error()
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._error() if all(call.done() for call in self.pending) else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors()

    def source_rank(self) -> int:
        return self.requests[0].peer

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[Any]:
        if self._future is None:
            # A future knows the streams of these devices only.
            devices = {it.device for it in self._tensors() if it.device.type in ("cuda", "xpu")}
            trigger = torch.futures.Future[None](devices=list(devices))
            # Only an error from a callback reaches C++ as one. DDP would take that of
            # `set_exception` for a tensor. The callback must not hold this object, which holds it.
            twin = Work(self.requests, self.pending, self._stream, self._watcher)
            self._future = trigger.then(lambda _: twin.result())
            if self.pending:
                self._watcher.submit(partial(twin._watch, trigger))
            else:
                trigger.set_result(None)
        return self._future

    def _watch(self, trigger: torch.futures.Future[None]) -> None:
        for call in self.pending:
            with contextlib.suppress(Exception):
                call.wait(None, None)
        WAITERS.submit(partial(trigger.set_result, None))

    def _tensors(self) -> list[torch.Tensor]:
        return [tensor for it in self.requests for tensor in it.outputs or it.inputs]

    def _error(self) -> Exception | None:
        try:
            self.wait()
        except Exception as error:
            return error
        return None
