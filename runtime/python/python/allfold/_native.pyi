# The docstrings are in the module. Run `tests/python` to check this file against it.

import os
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from types import TracebackType
from typing import (
    Any,
    Generic,
    Literal,
    Protocol,
    Self,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    final,
    type_check_only,
)

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from typing_extensions import Buffer as _HasBufferProtocol
from typing_extensions import disjoint_base

from allfold._results import Summary, Top

__version__: str

@type_check_only
class _HasDLPack(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...

_Foreign: TypeAlias = NDArray[Any] | _HasBufferProtocol | _HasDLPack
_Array: TypeAlias = Buffer | _Foreign
_Op: TypeAlias = Literal["sum", "prod", "min", "max", "avg", "and", "or", "xor"]
_Wire: TypeAlias = Literal["bf16", "f16", "bfloat16", "float16"]
_Link: TypeAlias = Literal["auto", "peer", "opaque-fd", "host-import", "staged"]
_Engine: TypeAlias = Literal["auto", "device", "host"]
_Algorithm: TypeAlias = Literal["auto", "one-shot", "two-shot", "hub", "ring"]
_Memory: TypeAlias = Literal["auto", "discrete"]

_T = TypeVar("_T")
# On a group, each of these four has an entry for every rank of this process.
_Arrays = TypeVar("_Arrays")
_Peers = TypeVar("_Peers")
_Counts = TypeVar("_Counts")
_Weights = TypeVar("_Weights")
_Result = TypeVar("_Result")

_GroupCalls: TypeAlias = Calls[
    Sequence[_Array] | Sharded, Sequence[int], Sequence[Sequence[int]], Sequence[float], _Result
]

@type_check_only
class _Options(TypedDict, total=False):
    devices: str | Sequence[str | int] | None
    link: _Link | None
    engine: _Engine | None
    algorithm: _Algorithm | None
    memory: _Memory | None
    timeout: float | timedelta | None
    chunk_bytes: int | None
    trace: str | os.PathLike[str] | None
    job: tuple[str, int, int] | None
    one_process: bool

def devices() -> list[DeviceInfo]: ...
def _command(arguments: Sequence[str]) -> int: ...

@disjoint_base
class Calls(Generic[_Arrays, _Peers, _Counts, _Weights, _Result]):
    def all_reduce(
        self,
        x: _Arrays,
        op: _Op = "sum",
        *,
        out: _Arrays | None = None,
        weight: _Weights | None = None,
        wire: _Wire | None = None,
    ) -> _Result: ...
    def all_reduce_list(
        self,
        xs: Iterable[_Arrays],
        op: _Op = "sum",
        *,
        weight: _Weights | None = None,
        wire: _Wire | None = None,
    ) -> _Result: ...
    def reduce(
        self,
        x: _Arrays,
        op: _Op = "sum",
        root: int = 0,
        *,
        out: _Array | None = None,
        weight: _Weights | None = None,
        wire: _Wire | None = None,
    ) -> _Result: ...
    def broadcast(self, x: _Arrays, root: int = 0, *, wire: _Wire | None = None) -> _Result: ...
    def all_gather(
        self, x: _Arrays, out: _Arrays, *, axis: int = 0, wire: _Wire | None = None
    ) -> _Result: ...
    def gather(
        self, x: _Arrays, out: _Array | None = None, root: int = 0, *, wire: _Wire | None = None
    ) -> _Result: ...
    def reduce_scatter(
        self,
        x: _Arrays,
        out: _Arrays,
        op: _Op = "sum",
        *,
        weight: _Weights | None = None,
        wire: _Wire | None = None,
    ) -> _Result: ...
    def scatter(
        self, x: _Array | None, out: _Arrays, root: int = 0, *, wire: _Wire | None = None
    ) -> _Result: ...
    def all_to_all(
        self,
        x: _Arrays,
        out: _Arrays,
        *,
        send: _Counts | None = None,
        receive: _Counts | None = None,
        wire: _Wire | None = None,
    ) -> _Result: ...
    def barrier(self) -> _Result: ...
    def send_receive(
        self, x: _Arrays, to: _Peers, out: _Arrays, source: _Peers, *, wire: _Wire | None = None
    ) -> _Result: ...

class RankCalls(Calls[_Array, int, Sequence[int], float, _Result]):
    def send(self, x: _Array, to: int, *, wire: _Wire | None = None) -> _Result: ...
    def receive(self, out: _Array, source: int, *, wire: _Wire | None = None) -> _Result: ...

@final
class Rank(RankCalls[Report]):
    @property
    def index(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def info(self) -> DeviceInfo: ...
    @property
    def stream(self) -> int: ...
    def zeros(self, size: int, dtype: DTypeLike = "float32") -> Buffer: ...
    def upload(self, data: ArrayLike | _Foreign) -> Buffer: ...
    def wrap(self, x: _Foreign) -> Buffer: ...
    def start(self, key: str | None = None) -> RankCalls[Pending]: ...
    def split(self, color: int | None) -> Rank | None: ...
    def subgroup(self, members: Sequence[int]) -> Rank: ...
    def synchronize(self) -> None: ...
    def scope(self, name: str) -> Scope: ...
    def abort(self) -> None: ...

@final
class Group(_GroupCalls[Report]):
    def __new__(
        cls,
        *,
        devices: str | Sequence[str | int] | None = None,
        ranks: int | None = None,
        link: _Link | None = None,
        engine: _Engine | None = None,
        algorithm: _Algorithm | None = None,
        memory: _Memory | None = None,
        timeout: float | timedelta | None = None,
        chunk_bytes: int | None = None,
        trace: str | os.PathLike[str] | None = None,
        job: tuple[str, int, int] | None = None,
        one_process: bool = False,
        streams: Iterable[tuple[int, object]] | None = None,
    ) -> Self: ...
    @staticmethod
    def for_tests(ranks: int, seed: int = 0, **options: Unpack[_Options]) -> Group: ...
    @property
    def size(self) -> int: ...
    @property
    def ranks(self) -> tuple[Rank, ...]: ...
    def link(self, a: int, b: int) -> LinkInfo | None: ...
    def run(self, work: Callable[[Rank], _T]) -> list[_T]: ...
    def start(self, key: str | None = None) -> _GroupCalls[Pending]: ...
    def split(self, colors: Sequence[int | None]) -> list[Group]: ...
    def subgroup(self, members: Sequence[int]) -> Group: ...
    def shrink(self) -> Survivors: ...
    def shard(
        self, data: ArrayLike | _Foreign, weights: Sequence[float] | None = None
    ) -> Sharded: ...
    def join(self, shards: Sequence[Buffer]) -> Sharded: ...
    def kernel(self, wgsl: str) -> Kernel: ...
    def synchronize(self) -> None: ...
    def abort(self) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None: ...

@final
class Survivors:
    @property
    def group(self) -> Group: ...
    @property
    def old_ranks(self) -> list[int]: ...
    @property
    def completed(self) -> int: ...

@final
class Pending:
    def wait(self) -> Report: ...
    def done(self) -> bool: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None: ...

@final
class Scope:
    def __enter__(self) -> None: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None: ...

@final
class Buffer:
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def device_ptr(self) -> int: ...
    def write(self, data: ArrayLike | _Foreign) -> None: ...
    def read(self, out: _Foreign) -> None: ...
    def to_numpy(self) -> NDArray[Any]: ...
    def view(self, dtype: DTypeLike) -> Buffer: ...
    def __array__(
        self, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> NDArray[Any]: ...
    def __len__(self) -> int: ...
    def __getitem__(self, range: slice, /) -> Buffer: ...

@disjoint_base
class Values:
    def sum(
        self, axis: int | None = None, dtype: DTypeLike | None = None, out: Sharded | None = None
    ) -> Any: ...
    def prod(
        self, axis: int | None = None, dtype: DTypeLike | None = None, out: Sharded | None = None
    ) -> Any: ...
    def min(
        self, axis: int | None = None, dtype: DTypeLike | None = None, out: Sharded | None = None
    ) -> Any: ...
    def max(
        self, axis: int | None = None, dtype: DTypeLike | None = None, out: Sharded | None = None
    ) -> Any: ...
    def mean(
        self, axis: int | None = None, dtype: DTypeLike | None = None, out: Sharded | None = None
    ) -> Any: ...
    def argmin(
        self, axis: int | None = None, dtype: DTypeLike | None = None, out: Sharded | None = None
    ) -> Any: ...
    def argmax(
        self, axis: int | None = None, dtype: DTypeLike | None = None, out: Sharded | None = None
    ) -> Any: ...
    def norm(
        self, axis: int | None = None, dtype: DTypeLike | None = None, out: Sharded | None = None
    ) -> Any: ...
    def logsumexp(
        self, axis: int | None = None, dtype: DTypeLike | None = None, out: Sharded | None = None
    ) -> Any: ...
    def var(
        self,
        axis: int | None = None,
        dtype: DTypeLike | None = None,
        out: Sharded | None = None,
        ddof: int = 0,
    ) -> Any: ...
    def std(
        self,
        axis: int | None = None,
        dtype: DTypeLike | None = None,
        out: Sharded | None = None,
        ddof: int = 0,
    ) -> Any: ...
    def summary(
        self,
        axis: int | None = None,
        dtype: DTypeLike | None = None,
        out: Sharded | None = None,
        ddof: int = 0,
    ) -> Summary: ...
    def cumsum(
        self,
        axis: int | None = None,
        dtype: DTypeLike | None = None,
        out: Sharded | None = None,
        *,
        exclusive: bool = False,
    ) -> Sharded: ...
    def top_k(self, k: int, axis: int | None = None, *, largest: bool = True) -> Top: ...
    def histogram(
        self,
        bins: int | Sequence[float] | NDArray[Any] | None = None,
        range: Sequence[float] | None = None,
    ) -> tuple[NDArray[np.int64], NDArray[Any]]: ...

@final
class OnDevices:
    def sum(self) -> tuple[Buffer, ...]: ...
    def prod(self) -> tuple[Buffer, ...]: ...
    def min(self) -> tuple[Buffer, ...]: ...
    def max(self) -> tuple[Buffer, ...]: ...
    def mean(self) -> tuple[Buffer, ...]: ...
    def argmin(self) -> tuple[Buffer, ...]: ...
    def argmax(self) -> tuple[Buffer, ...]: ...
    def dot(self, other: Sharded) -> tuple[Buffer, ...]: ...
    def norm(self) -> tuple[Buffer, ...]: ...
    def var(self) -> tuple[Buffer, ...]: ...
    def std(self) -> tuple[Buffer, ...]: ...
    def logsumexp(self) -> tuple[Buffer, ...]: ...

@final
class Sharded(Values):
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def shards(self) -> tuple[Buffer, ...]: ...
    @property
    def offsets(self) -> list[int]: ...
    @property
    def on_devices(self) -> OnDevices: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    def with_rows(self, row_len: int) -> Sharded: ...
    def dot(self, other: Sharded) -> np.number[Any]: ...
    def zeros_like(self, dtype: DTypeLike | None = None) -> Sharded: ...
    def to_numpy(self) -> NDArray[Any]: ...
    def __array__(
        self, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> NDArray[Any]: ...
    def __len__(self) -> int: ...

@final
class Kernel:
    def __call__(
        self, *arguments: Sharded | float | np.number[Any] | NDArray[Any] | Sequence[Buffer]
    ) -> None: ...
    def map(
        self,
        *arguments: Sharded | float | np.number[Any] | NDArray[Any] | Sequence[Buffer],
        dtype: DTypeLike | None = None,
    ) -> Values: ...

@final
class DeviceInfo:
    @property
    def index(self) -> int | None: ...
    @property
    def name(self) -> str: ...
    @property
    def backend(self) -> str: ...
    @property
    def driver(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def pci_address(self) -> str | None: ...

@final
class LinkInfo:
    @property
    def link(self) -> str: ...
    @property
    def reason(self) -> str: ...

@final
class Report:
    @property
    def links(self) -> list[str]: ...
    @property
    def engines(self) -> list[str]: ...
    @property
    def algorithm(self) -> str | None: ...
    @property
    def received(self) -> Any: ...
