"""One call in allfold's terms, and the checks of PyTorch's arguments."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

# Any other type moves as bytes, and has no arithmetic.
_TYPES = {
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e5m2: "f8e5m2",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex32: "f16",
    torch.complex64: "f32",
    torch.complex128: "f64",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.bool: "u8",
}

_BITWISE = {"BAND": "and", "BOR": "or", "BXOR": "xor"}
_LINEAR = {"SUM": "sum", "AVG": "avg", "PREMUL_SUM": "sum"}
_ORDERED = {"MIN": "min", "MAX": "max"}


def _operations(dtype: torch.dtype) -> dict[str, str]:
    if dtype == torch.bool:
        return {"SUM": "or", "PRODUCT": "and"} | _ORDERED | _BITWISE
    if dtype.is_complex:
        return _LINEAR
    if dtype.is_floating_point:
        return {"PRODUCT": "prod"} | _LINEAR | _ORDERED
    return {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod"} | _ORDERED | _BITWISE


_KINDS: Any = torch.distributed.ReduceOp.RedOpType
_PREMUL_SUM = int(_KINDS.PREMUL_SUM)
# By type and by PyTorch's number for the operation.
_OPS = {
    (dtype, int(getattr(_KINDS, theirs))): ours
    for dtype in _TYPES
    for theirs, ours in _operations(dtype).items()
}


@dataclass(slots=True)
class Request:
    """A side that has a part for each rank is either a list of those, or one tensor of all.

    A check that fails does not raise. It sets `refusal`, so that the call takes its turn and fails
    on every rank.
    """

    name: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    # What the ranks must agree on.
    shape: Sequence[int] | None = None
    # The root, or the other end of a transfer.
    peer: int = 0
    dtype: str = "u8"
    op: str = "sum"
    # What each input is multiplied by first.
    factor: float | None = None
    # An all-to-all's bytes to each rank, and from each.
    splits: tuple[list[int], list[int]] | None = None
    key: str | None = None
    timeout: timedelta | None = None
    refusal: str | None = None
    # For a transfer that one of our threads makes: set once the program waits for it, or polls it.
    awaited: threading.Event | None = None

    def __post_init__(self) -> None:
        if self.peer < 0 and self.name not in ("send", "recv"):
            self.refuse(f"the root is {self.peer}")
            self.peer = 0
        tensors = (*self.inputs, *self.outputs)
        if not tensors:
            return
        first = tensors[0]
        self.dtype = _TYPES.get(first.dtype, "u8")
        for other in tensors:
            if other is first:
                continue
            if other.dtype != first.dtype or other.device != first.device:
                both = (f"{it.dtype} on {it.device}" for it in (first, other))
                self.refuse(f"it has tensors of {' and of '.join(both)}")
            elif other.layout != torch.strided:
                self.refuse(f"it has a tensor with the layout {other.layout}")
        if first.layout != torch.strided:
            self.refuse(f"it has a tensor with the layout {first.layout}")
        for output in self.outputs:
            if not output.is_contiguous() and _repeats(output):
                self.refuse("its output is expanded, so its elements share their memory")

    def refuse(self, why: str) -> "Request":
        self.refusal = self.refusal or why
        self.inputs = self.outputs = ()
        self.splits = None
        return self

    def reduce_by(self, op: Any) -> "Request":
        """`op` is a `ReduceOp`, or one of its kinds."""
        if self.inputs:
            kind, dtype = getattr(op, "op", op), self.inputs[0].dtype
            number = kind.value
            ours = _OPS.get((dtype, number))
            if ours is None:
                return self.refuse(f"ReduceOp.{kind.name} is not for {dtype}")
            self.op = ours
            if number == _PREMUL_SUM:
                # Older versions have no attribute for it.
                self.factor = float(op.__getstate__()[1])
        return self

    def expect_parts(self, parts: Sequence[Tensor], size: int, own: Tensor) -> "Request":
        """Requires a list with a tensor like `own` for each rank."""
        if len(parts) != size:
            return self.refuse(f"its list has {len(parts)} tensors, but there are {size} ranks")
        for part in parts:
            if part.numel() != own.numel():
                shapes = f"{list(part.shape)}, but its own has {list(own.shape)}"
                return self.refuse(f"a tensor in its list has the shape {shapes}")
        return self

    def expect_uneven_parts(
        self, parts: Sequence[Tensor], size: int, own: Tensor, rank: int
    ) -> "Request":
        """Requires a list with a tensor for each rank, of which that for `rank` is like `own`."""
        if len(parts) != size:
            return self.expect_parts(parts, size, own)
        lengths = [part.numel() for part in parts]
        is_even = all(part.shape == parts[0].shape for part in parts)
        self.shape = (size, *parts[0].shape) if is_even else lengths
        return self.expect_parts([parts[rank]], 1, own)

    def expect_whole(self, whole: Tensor, size: int, own: Tensor) -> "Request":
        """Requires one tensor that holds one like `own` for each rank."""
        if whole.numel() != size * own.numel():
            shapes = f"{list(whole.shape)} does not hold {size} of the shape {list(own.shape)}"
            self.refuse(f"its tensor of the shape {shapes}")
        return self

    def split_rows(self, size: int, sent: Sequence[int], received: Sequence[int]) -> "Request":
        """Cuts the two tensors of an all-to-all into so many rows. No counts mean equal ones."""
        splits = []
        for tensor, rows in zip((*self.inputs, *self.outputs), (sent, received), strict=False):
            total, *row = tensor.shape or (1,)
            rows = rows or [total // size] * size
            if len(rows) != size or sum(rows) != total or min(rows) < 0:
                cut = f"{list(tensor.shape)} can't be cut into {list(rows)} rows for {size} ranks"
                return self.refuse(f"its tensor of the shape {cut}")
            row_bytes = math.prod(row) * tensor.element_size()
            splits.append([count * row_bytes for count in rows])
        if splits:
            self.splits = (splits[0], splits[1])
        return self


def _repeats(tensor: Tensor) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return any(length > 1 and stride == 0 for length, stride in axes)


def shape_of(tensor: Tensor) -> Sequence[int]:
    """The shape that ranks compare. Programs mix scalars and arrays of one element freely."""
    return tensor.shape or (1,)
