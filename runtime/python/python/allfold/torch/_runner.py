"""Decides on which thread each call of a process group is made, and keeps them in order.

A call on memory that allfold can reach starts at once, and needs no Python from then on. Any other
needs PyTorch's copies around it. If it may not block, it goes to the group's own thread, and so do
the collectives behind it until that thread has caught up. Sends and receives are in no such order.
"""

import concurrent.futures
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from allfold import Error
from allfold.torch._gloo import Carrier
from allfold.torch._request import Request
from allfold.torch._staging import Stage, mark_caller
from allfold.torch._threads import Threads
from allfold.torch._work import OnThread, Pending

# How long the calls that a program leaves behind get to end.
GRACE = timedelta(seconds=2)
# How long another machine gets to take what has been sent to it.
_LAST_BYTES_TIME = timedelta(seconds=30)
_NOW = timedelta(0)

_T = TypeVar("_T")


class Runner:
    """`carrier` is there if the group spans machines."""

    def __init__(self, stage: Stage, carrier: Carrier | None) -> None:
        self.stage, self.communicator, self._carrier = stage, stage.communicator, carrier
        self._collectives = Threads("allfold collectives", in_order=True)
        self._sends, self._receives = Threads("allfold send"), Threads("allfold receive")
        # Collectives end in order, so one thread can wait on behalf of all their futures.
        self.watcher = Threads("allfold watcher", in_order=True)
        self._last_queued: concurrent.futures.Future[None] | None = None
        self._open_sends = weakref.WeakSet[threading.Event]()
        self._parent: Runner | None = None
        self._subgroups = set[Runner]()

    def subgroup(self, members: list[int]) -> "Runner":
        communicator, stage = self.communicator.subgroup(members), self.stage
        runner = Runner(Stage(communicator, len(members), stage.device, stage.piece_bytes), None)
        runner._parent = self
        self._subgroups.add(runner)
        return runner

    def run(self, request: Request) -> None:
        """Makes a collective, and waits for it."""
        self._guard(self._run, request)

    def start(self, request: Request) -> Pending:
        """Starts a collective."""
        return self._guard(self._start, request)

    def _run(self, request: Request) -> None:
        if self._last_queued is not None:
            self.communicator.check()
            # Its error is for whoever waits for it.
            self._last_queued.exception()
        operands = self.stage.operands(request)
        if operands is not None:
            self.communicator.run(request, operands)
        else:
            self._after_others(partial(self.stage.run, request, mark_caller(request)))

    def _start(self, request: Request) -> Pending:
        is_first = self._last_queued is None or self._last_queued.done()
        if is_first and (call := self._start_directly(request)):
            return call
        return self.queue(request.name, partial(self.stage.run, request, mark_caller(request)))

    def queue(self, name: str, job: Callable[[], None]) -> Pending:
        """Has `job` make its collectives, behind those so far."""
        self.communicator.check()
        self._last_queued = self._collectives.submit(partial(self._after_others, job))
        return OnThread(self._last_queued, name)

    def start_transfer(self, request: Request, tag: int) -> Pending:
        """Starts a send or a receive."""
        sends = request.name == "send"
        request.key = self.communicator.next_key(sends, request.peer, tag)
        if call := self._start_directly(request):
            return call
        request.awaited = threading.Event()
        if sends:
            self._open_sends.add(request.awaited)
        job = partial(self._guard, self.stage.run, request, mark_caller(request))
        threads = self._sends if sends else self._receives
        return OnThread(threads.submit(job), request.name, request.awaited)

    def start_open_receive(self, request: Request, tag: int) -> Pending:
        """Starts a receive from whichever rank sends first."""
        place = self.communicator.next_place(tag)
        request.awaited = awaited = threading.Event()

        def receive(caller: Any) -> None:
            found = None
            while found is None:
                found = self.communicator.find_sender(tag, place, awaited.is_set())
            request.peer, request.key = found
            self.stage.run(request, caller)

        job = partial(self._guard, receive, mark_caller(request))
        return OnThread(self._receives.submit(job), request.name, awaited)

    def destroy(self) -> None:
        """Waits for every call but the receives, which a program may leave open, and leaves."""
        try:
            for runner in (*self._subgroups, self):
                if runner._is_open():
                    runner.communicator.flush()
                    runner._collectives.join(None)
                    for awaited in list(runner._open_sends):
                        awaited.set()
                    runner._sends.join(None)
        finally:
            # To give a receive up would end the parent too, so that is left until the parent ends.
            is_idle = self._is_open() and self.communicator.is_idle() and self._receives.join(_NOW)
            if is_idle or self._parent is None:
                self.close()

    def close(self) -> None:
        """Leaves the group. A call that has not ended in a moment ends it for all ranks."""
        if not self._is_open():
            return
        for runner in list(self._subgroups):
            runner.close()
        for threads in (self._collectives, self._sends, self._receives):
            if not threads.join(GRACE):
                self.communicator.abort("left a process group while a call was pending")
                threads.join(GRACE)
        self.communicator.close(GRACE)
        self.watcher.join(GRACE)
        if self._parent:
            self._parent._subgroups.discard(self)
        if self._carrier:
            self._carrier.join(_LAST_BYTES_TIME)
            self._carrier = None

    def _is_open(self) -> bool:
        """It is not in a child of `fork`."""
        try:
            self.communicator.check()
        except Error:
            return False
        return True

    def _start_directly(self, request: Request) -> Pending | None:
        operands = self.stage.operands(request)
        if operands is None:
            return None
        # Meanwhile the program may give a tensor other memory.
        storages = [it.untyped_storage() for it in (*request.inputs, *request.outputs)]
        return self.communicator.start(request, (*operands[:-1], (operands[-1], storages)))

    def _after_others(self, job: Callable[[], None]) -> None:
        # Its copies may read what a call that has started is still to write.
        self.communicator.drain()
        self._guard(job)

    def _guard(self, job: Callable[..., _T], *arguments: Any) -> _T:
        try:
            return job(*arguments)
        except Error:
            raise
        except BaseException as error:
            # The others would otherwise pair their call with this rank's next call.
            self.communicator.abort(f"failed within a call: {error!r}")
            raise
