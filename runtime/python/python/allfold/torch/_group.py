"""The methods that PyTorch calls, from Python and from C++.

Several have two names, of which PyTorch took the second near version 2.13. Most also take the short
forms of the base class: a tensor for a list of one, and a root or an operation for the options.
"""

import contextlib
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from allfold.torch._options import HOST, Options
from allfold.torch._request import Request, shape_of
from allfold.torch._runner import Runner
from allfold.torch._sparse import sum_sparse
from allfold.torch._threads import WAITERS
from allfold.torch._work import Pending, Work

# The base class's signatures differ between the versions that this serves.
if TYPE_CHECKING:
    _Base = Any
else:
    _Base = dist.ProcessGroup

_Tensors = Sequence[Tensor]
_SUM = dist.ReduceOp.SUM
_NO_TIME = timedelta(0)
_is_profiled = torch._C._autograd._profiler_enabled


class ProcessGroup(_Base):  # type: ignore[misc]
    """What `init_process_group("allfold")` and `new_group` make."""

    # PyTorch asks these of `_get_backend`.
    supports_coalescing = supports_splitting = supports_shrinking = False

    def __init__(
        self, rank: int, size: int, runner: Runner, options: Options, timeout: timedelta
    ) -> None:
        super().__init__(rank, size)
        self.runner, self.options, self.timeout = runner, options, timeout
        self.store: Store | None = None
        self._rank, self._size, self._stream = rank, size, runner.stage.stream
        self._name = self._description = ""
        # The calls since `_start_coalescing`.
        self._coalesced: list[Work] | None = None

    def allreduce(
        self, tensors: Tensor | _Tensors, opts: Any = None, timeout: Any = None, *, op: Any = _SUM
    ) -> Work:
        tensors, op = _listed(tensors), getattr(opts, "reduceOp", opts or op)
        if len(tensors) == 1 and tensors[0].is_sparse and op == _SUM:
            done = Request("all_reduce", (), ())
            done.outputs = tensors
            job = sum_sparse(self.runner.stage, tensors[0])
            return self._work([done], [self.runner.queue(done.name, job)])
        return self._call(_each("all_reduce", tensors, tensors).reduce_by(op), opts, timeout)

    def reduce(
        self, tensors: Tensor | _Tensors, opts: Any = 0, op: Any = _SUM, timeout: Any = None
    ) -> Work:
        tensors, root = _listed(tensors), _root(opts)
        request = _each("reduce", tensors, tensors if root == self._rank else (), root)
        return self._call(request.reduce_by(getattr(opts, "reduceOp", op)), opts, timeout)

    def broadcast(self, tensors: Tensor | _Tensors, opts: Any = 0, timeout: Any = None) -> Work:
        tensors, root = _listed(tensors), _root(opts)
        inputs, outputs = (tensors, ()) if root == self._rank else ((), tensors)
        return self._call(_each("broadcast", inputs, outputs, root), opts, timeout)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._call(self._all_gather(_parts(outputs), _listed(inputs)), opts)

    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._call(self._all_gather_whole(output, input), opts)

    all_gather_single = _allgather_base

    def gather(self, outputs: Any, inputs: Any, opts: Any = 0, timeout: Any = None) -> Work:
        root, inputs = _root(opts), _listed(inputs)
        parts = _parts(outputs) if root == self._rank else ()
        request = _each("gather", inputs, parts, root)
        if root == self._rank and request.inputs:
            request.expect_parts(parts, self._size, inputs[0])
        return self._call(request, opts, timeout)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = 0) -> Work:
        root = _root(opts)
        if root != self._rank:
            return self._call(_each("gather", [input], (), root), opts)
        request = _each("gather", [input], [output], root)
        return self._call(request.expect_whole(output, self._size, input), opts)

    gather_into_tensor = gather_single

    def scatter(self, outputs: Any, inputs: Any, opts: Any = 0, timeout: Any = None) -> Work:
        root, outputs = _root(opts), _listed(outputs)
        parts = _parts(inputs) if root == self._rank else ()
        request = _with_own(Request("scatter", parts, outputs, None, root), outputs)
        if root == self._rank and request.outputs:
            request.expect_parts(parts, self._size, outputs[0])
        return self._call(request, opts, timeout)

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, *, op: Any = _SUM
    ) -> Work:
        outputs, parts = _listed(outputs), _parts(inputs)
        request = _with_own(Request("reduce_scatter", parts, outputs), outputs)
        if request.outputs:
            request.expect_uneven_parts(parts, self._size, outputs[0], self._rank)
        return self._call(request.reduce_by(getattr(opts, "reduceOp", opts or op)), opts, timeout)

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._call(self._reduce_scatter_whole(output, input, opts), opts)

    reduce_scatter_single = _reduce_scatter_base

    def alltoall(self, outputs: _Tensors, inputs: _Tensors, opts: Any = None) -> Work:
        request = Request("all_to_all", inputs, outputs)
        if not len(inputs) == len(outputs) == self._size:
            lengths = f"{len(inputs)} and {len(outputs)} tensors, but there are {self._size} ranks"
            request.refuse(f"its lists have {lengths}")
        elif not request.refusal:
            request.splits = [it.nbytes for it in inputs], [it.nbytes for it in outputs]
        return self._call(request, opts)

    def alltoall_base(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work:
        request = Request("all_to_all", [input], [output])
        request.split_rows(self._size, input_split_sizes, output_split_sizes)
        return self._call(request, opts)

    all_to_all_single = alltoall_base

    def allreduce_coalesced(self, tensors: _Tensors, opts: Any = None) -> Work:
        op, lists = getattr(opts, "reduceOp", _SUM), [[tensor] for tensor in tensors]
        return self._start([_each("all_reduce", it, it).reduce_by(op) for it in lists], opts)

    def allgather_coalesced(
        self, outputs: Sequence[_Tensors], inputs: _Tensors, opts: Any = None
    ) -> Work:
        """`outputs` has a list for each rank, with a tensor for each input."""
        columns = [[row[k] for row in outputs if k < len(row)] for k in range(len(inputs))]
        pairs = zip(columns, inputs, strict=True)
        return self._start([self._all_gather(parts, [own]) for parts, own in pairs], opts)

    def allgather_into_tensor_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._start([self._all_gather_whole(*pair) for pair in pairs], opts)

    all_gather_single_coalesced = allgather_into_tensor_coalesced

    def reduce_scatter_tensor_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._start([self._reduce_scatter_whole(*pair, opts) for pair in pairs], opts)

    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced

    def start_coalescing(self, device: torch.device) -> None:
        """Calls start as usual meanwhile, and allfold fuses the small ones by itself."""
        self._coalesced = []

    _start_coalescing = start_coalescing

    def end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        requests = [request for work in works for request in work.requests]
        return self._work(requests, [call for work in works for call in work.pending])

    _end_coalescing = end_coalescing

    def barrier(self, opts: Any = None, timeout: Any = None) -> Work:
        return self._call(Request("barrier", (), ()), opts, timeout)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every barrier is monitored: its timeout names all missing ranks, on all that came."""
        is_set = timeout is not None and timeout >= _NO_TIME
        self.runner.run(Request("barrier", (), (), timeout=timeout if is_set else None))

    def send(self, tensors: _Tensors, peer: int, tag: int) -> Work:
        return self._transfer(_each("send", tensors, (), peer), tag)

    def recv(self, tensors: _Tensors, peer: int, tag: int) -> Work:
        return self._transfer(_each("recv", (), tensors, peer), tag)

    def recv_anysource(self, tensors: _Tensors, tag: int) -> Work:
        request = _flattened(_each("recv", (), tensors))
        return self._work([request], [self.runner.start_open_receive(request, tag)])

    recvAnysource = recv_anysource

    def set_timeout(self, timeout: timedelta) -> None:
        granted = self.runner.communicator.set_timeout(timeout)
        if granted < timeout:
            why = f"allfold can't raise a timeout above the {granted} that the group began with"
            warnings.warn(why, stacklevel=2)

    _set_default_timeout = set_timeout

    def abort(self) -> None:
        self.runner.communicator.abort("aborted a process group")
        self.runner.close()

    def shutdown(self) -> None:
        self.runner.destroy()

    def getBackendName(self) -> str:
        return "allfold"

    _get_backend_name = getBackendName

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Store | None:
        return self.store

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    get_backend = _get_backend

    @property
    def _device_types(self) -> list[torch.device]:
        # While it registers a group, PyTorch looks for a C++ backend behind each device.
        if self not in dist.distributed_c10d._world.pg_map:
            return []
        accelerator = torch.accelerator.current_accelerator()
        return [HOST] if accelerator is None else [HOST, accelerator]

    def _all_gather(self, parts: _Tensors, inputs: _Tensors) -> Request:
        request = _each("all_gather", inputs, parts)
        if request.inputs:
            request.expect_uneven_parts(parts, self._size, inputs[0], self._rank)
        return request

    def _all_gather_whole(self, output: Tensor, input: Tensor) -> Request:
        request = Request("all_gather", [input], [output], shape_of(output))
        return request.expect_whole(output, self._size, input)

    def _reduce_scatter_whole(self, output: Tensor, input: Tensor, opts: Any) -> Request:
        request = Request("reduce_scatter", [input], [output], shape_of(input))
        request.expect_whole(input, self._size, output)
        return request.reduce_by(getattr(opts, "reduceOp", _SUM))

    def _call(self, request: Request, opts: Any, timeout: timedelta | None = None) -> Work:
        if getattr(opts, "asyncOp", True):
            return self._start([request], opts, timeout)
        request.timeout = _timeout(opts, timeout)
        if _is_profiled():
            with _span(request):
                self.runner.run(request)
        else:
            self.runner.run(request)
        return Work((request,), (), self._stream, WAITERS)

    def _start(self, requests: list[Request], opts: Any, timeout: timedelta | None = None) -> Work:
        pending = []
        for request in requests:
            request.timeout = _timeout(opts, timeout)
            with _span(request):
                pending.append(self.runner.start(request))
        return self._work(requests, pending)

    def _transfer(self, request: Request, tag: int) -> Work:
        with _span(request):
            return self._work([request], [self.runner.start_transfer(_flattened(request), tag)])

    def _work(self, requests: list[Request], pending: list[Pending]) -> Work:
        is_ordered = all(request.name not in ("send", "recv") for request in requests)
        work = Work(requests, pending, self._stream, self.runner.watcher if is_ordered else WAITERS)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work


def _each(name: str, inputs: _Tensors, outputs: _Tensors, peer: int = 0) -> Request:
    """A call in which each rank has one tensor of its own: its input, or else its output."""
    return _with_own(Request(name, inputs, outputs, None, peer), inputs or outputs)


def _with_own(request: Request, own: _Tensors) -> Request:
    if len(own) != 1:
        return request.refuse(f"it passed {len(own)} tensors of its own, and not one")
    request.shape = shape_of(own[0])
    return request


def _flattened(request: Request) -> Request:
    """The two ends of a transfer need only have equally many elements."""
    request.shape = [tensor.numel() for tensor in request.inputs or request.outputs]
    return request


def _listed(tensors: Tensor | _Tensors) -> _Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _parts(lists: Any) -> _Tensors:
    """The list with a tensor for each rank, which may be wrapped in another."""
    return [tensor for entry in lists for tensor in _listed(entry)]


def _root(opts: Any) -> int:
    return opts if isinstance(opts, int) else opts.rootRank


def _timeout(opts: Any, timeout: timedelta | None) -> timedelta | None:
    timeout = timeout or (opts if isinstance(opts, timedelta) else getattr(opts, "timeout", None))
    # A negative one stands for none.
    return timeout if timeout is not None and timeout > _NO_TIME else None


def _span(request: Request) -> Any:
    """Shows a call in PyTorch's profiler."""
    if not _is_profiled():
        return contextlib.nullcontext()
    return torch.profiler.record_function(f"allfold:{request.name}")
