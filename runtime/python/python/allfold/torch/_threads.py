"""The threads that do what needs Python after a call has returned."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta

_IDLE_S = 10.0

_Job = tuple[Callable[[], object], Future[None]]


class Threads:
    """Runs each job at once, on a thread of its own, or else `in_order` on one thread.

    The standard library's pool has a limit, and makes the interpreter's exit wait for its jobs.
    """

    def __init__(self, name: str, *, in_order: bool = False) -> None:
        self._name, self._in_order = name, in_order
        self.reset()

    def reset(self) -> None:
        """Begins again with no threads, as a child of `fork` must."""
        lock = threading.Lock()
        self._has_jobs, self._is_idle = threading.Condition(lock), threading.Condition(lock)
        self._jobs = deque[_Job]()
        self._threads = self._unfinished = 0

    def submit(self, job: Callable[[], object]) -> Future[None]:
        """The future has the job's exception, if any."""
        future = Future[None]()
        with self._has_jobs:
            if self._threads <= (0 if self._in_order else self._unfinished):
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._threads += 1
            self._unfinished += 1
            self._jobs.append((job, future))
            self._has_jobs.notify()
        return future

    def join(self, patience: timedelta | None) -> bool:
        """Waits until there is no job, and says whether that happened in time."""
        seconds = None if patience is None else patience.total_seconds()
        with self._is_idle:
            return self._is_idle.wait_for(lambda: not self._unfinished, seconds)

    def _serve(self) -> None:
        while True:
            with self._has_jobs:
                if not self._has_jobs.wait_for(lambda: self._jobs, _IDLE_S):
                    self._threads -= 1
                    return
                job, future = self._jobs.popleft()
            try:
                job()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(None)
            # They hold tensors.
            del job, future
            with self._is_idle:
                self._unfinished -= 1
                self._is_idle.notify_all()


# A future's callback may wait for another future, so these must never wait for each other.
WAITERS = Threads("allfold future")

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=WAITERS.reset)
