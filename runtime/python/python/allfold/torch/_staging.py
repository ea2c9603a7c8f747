"""Brings tensors to memory that allfold can work on, and results back.

A dense tensor on the rank's own device is used where it lies. Any other crosses by PyTorch's own
copies. If a member of the group has a device that allfold can't reach, every large call is cut into
pieces, so that three things happen at once:

    download stream   | piece 1 | piece 2 | piece 3 |
    allfold                     | piece 1 | piece 2 | piece 3 |
    upload stream                         | piece 1 | piece 2 | piece 3 |

Cutting changes no bits, since an element's result does not depend on where it lies.
"""

import contextlib
import time
import warnings
from collections.abc import Sequence
from threading import Event
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from allfold.torch._backend import Communicator
from allfold.torch._options import HOST
from allfold.torch._request import Request

if TYPE_CHECKING:
    from allfold.torch._backend import _Operands

# A subclass may have no memory of its own.
_PLAIN = (Tensor, torch.nn.Parameter)

_LONGEST_NAP_S = 0.005

# Whether a call's input, and its output, have a part for each rank.
_HAS_PARTS = {
    "all_gather": (False, True),
    "gather": (False, True),
    "reduce_scatter": (True, False),
    "scatter": (True, False),
    "all_to_all": (True, True),
}


class _Lane:
    """A stream of our own for copies. Without one, each copy is over when it returns."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self._module = module
        self._stream = module and module.Stream(device)
        self.has_stream = module is not None

    def use(self) -> Any:
        return self._module.stream(self._stream) if self.has_stream else contextlib.nullcontext()

    def follow(self, event: Any) -> None:
        if event is not None:
            self._stream.wait_event(event)

    def mark(self) -> Any:
        """An event behind its work so far."""
        return self._stream.record_event() if self.has_stream else None


def _wait(event: Any) -> None:
    if event is not None:
        event.synchronize()


def _device_of(request: Request) -> torch.device:
    tensors = request.inputs or request.outputs
    return tensors[0].device if tensors else HOST


def _streams_of(device: torch.device) -> Any:
    """PyTorch's module for `device`, if that has streams."""
    module = getattr(torch, device.type, None) if device != HOST else None
    return module if hasattr(module, "Stream") else None


def mark_caller(request: Request) -> Any:
    """An event behind the work so far on this thread's current stream, if the call has one."""
    module = _streams_of(device := _device_of(request))
    return module and module.current_stream(device).record_event()


class Stage:
    """Makes the calls of one process group, whose rank in this process is on `device`."""

    def __init__(
        self, communicator: Communicator, size: int, device: torch.device, piece_bytes: int | None
    ) -> None:
        self.communicator, self.size, self.device = communicator, size, device
        self.piece_bytes = piece_bytes
        self.is_on_card = device != HOST
        self._lanes: dict[torch.device, tuple[_Lane, _Lane]] = {}

    def stream(self) -> int | None:
        """The current stream, if the rank is on a card."""
        return torch.cuda.current_stream(self.device).cuda_stream if self.is_on_card else None

    def operands(self, request: Request) -> "_Operands | None":
        """The call's own memory, if allfold can take all of it at once and as it is."""
        inputs, outputs = request.inputs, request.outputs
        if len(inputs) > 1 or len(outputs) > 1 or request.factor is not None:
            return None
        source, target = inputs[0] if inputs else None, outputs[0] if outputs else None
        if source is not None and not self._reaches(source):
            return None
        if target is not None and target is not source and not self._reaches(target):
            return None
        if self.piece_bytes and (request.splits or self._own_pieces(request) > 1):
            return None
        return self._operands(source, target, request.splits)

    def run(self, request: Request, caller: Any) -> None:
        """Makes any call, behind the event `caller`, and returns when its results are in place."""
        download, upload = self._lanes_for(request)
        for lane in (download, upload):
            lane.follow(caller)
            with lane.use():
                # The last copies of earlier calls may still be running.
                self.communicator.release_to(self.stream())
        # A thread of ours is in no mode, and only this one may write such tensors.
        with torch.inference_mode(any(tensor.is_inference() for tensor in request.outputs)):
            try:
                self._run_pieces(request, download, upload)
            finally:
                # PyTorch may reuse a tensor's memory as soon as it is dropped.
                _wait(download.mark())
                _wait(upload.mark())

    def _run_pieces(self, request: Request, download: _Lane, upload: _Lane) -> None:
        pieces = self._count_pieces(request)
        # `data` leaves autograd out, as a call in the tensor's own memory does.
        with download.use():
            inputs = [tensor.data.reshape(-1) for tensor in request.inputs]
        with upload.use():
            outputs = [tensor.data for tensor in request.outputs]
            flats = [it.view(-1) if _is_flat(it) else it.new_empty(it.numel()) for it in outputs]
        sides = [self._cut(request, 0, inputs, pieces), self._cut(request, 1, flats, pieces)]
        is_in_place = request.inputs is request.outputs
        is_async = download.has_stream

        def fetch(piece: int) -> tuple[Tensor | None, Any]:
            with download.use():
                return self._pack(sides[0][piece], request.factor, is_async), download.mark()

        ahead = fetch(0)
        # The buffer that the device may still be reading, and the event behind that.
        behind: tuple[Tensor | None, Any] = (None, None)
        for piece, (sent, received) in enumerate(zip(*sides, strict=True)):
            source, fetched = ahead
            if piece + 1 < pieces:
                ahead = fetch(piece + 1)
            _wait(fetched)
            splits = request.splits
            if splits and pieces > 1:
                splits = [part.nbytes for part in sent], [part.nbytes for part in received]
            with upload.use():
                is_direct = len(received) == 1 and self._reaches(received[0])
                if is_direct or not received:
                    target = received[0] if received else None
                else:
                    target = source if is_in_place else self._buffer(received, is_async)
                operands = self._operands(source, target, splits)
                if request.awaited and piece == 0:
                    self._run_when_met(request, operands, request.awaited)
                else:
                    self.communicator.run(request, operands)
                if target is not None and not is_direct:
                    for part, result in zip(received, _split(target, received), strict=True):
                        part.copy_(result, non_blocking=is_async)
            _wait(behind[1])
            behind = target, upload.mark()
        with upload.use():
            for output, flat in zip(outputs, flats, strict=True):
                if not _is_flat(output):
                    output.copy_(flat.view(output.shape))
        _wait(upload.mark())

    def _run_when_met(self, request: Request, operands: "_Operands", awaited: Event) -> None:
        """A transfer may stay open for any time. Its deadline runs only once it is `awaited`."""
        call, start = self.communicator.start(request, operands), time.monotonic()
        assert call is not None
        while not call.has_ended():
            if awaited.wait(min(_LONGEST_NAP_S, (time.monotonic() - start) / 16)):
                break
        call.wait(None, self.stream())

    def _reaches(self, tensor: Tensor) -> bool:
        return (
            type(tensor) in _PLAIN
            and (tensor.device == self.device if self.is_on_card else tensor.is_cpu)
            and tensor.is_contiguous()
            and not (tensor.is_conj() or tensor.is_neg())
        )

    def _operands(
        self, source: Tensor | None, target: Tensor | None, splits: Sequence[Sequence[int]] | None
    ) -> "_Operands":
        reads = None if source is None else (source.data_ptr(), source.nbytes)
        if target is source:
            writes = reads
        else:
            writes = None if target is None else (target.data_ptr(), target.nbytes)
        return reads, writes, splits, self.stream(), (source, target)

    def _lanes_for(self, request: Request) -> tuple[_Lane, _Lane]:
        device = _device_of(request)
        if device not in self._lanes:
            module = _streams_of(device)
            self._lanes[device] = _Lane(module, device), _Lane(module, device)
            if device.type == "cuda" and torch.version.hip is None and device != self.device:
                warnings.warn(
                    f"allfold copies the tensors of {device} to {self.device}, where its rank is. "
                    "To avoid that, call torch.cuda.set_device before init_process_group.",
                    stacklevel=1,
                )
        return self._lanes[device]

    def _step(self, request: Request) -> int:
        """How many elements of each part go into one piece."""
        assert self.piece_bytes
        parts = self.size if request.name in _HAS_PARTS else 1
        element_bytes = (request.inputs or request.outputs)[0].element_size()
        return max(1, self.piece_bytes // parts // element_bytes)

    def _lengths(self, request: Request, side: int) -> list[int]:
        """The elements in each part of the input, which is side 0, or of the output."""
        tensors = request.outputs if side else request.inputs
        if request.splits:
            return [count // tensors[0].element_size() for count in request.splits[side]]
        if len(tensors) == 1 and _HAS_PARTS.get(request.name, (False, False))[side]:
            return [tensors[0].numel() // self.size] * self.size
        return [tensor.numel() for tensor in tensors]

    def _own_pieces(self, request: Request) -> int:
        longest = max(self._lengths(request, 0) + self._lengths(request, 1), default=0)
        return -(-longest // self._step(request)) if longest else 1

    def _count_pieces(self, request: Request) -> int:
        """Ranks that differ in this also differ in `shape`, and so stop after the first."""
        if not self.piece_bytes:
            return 1
        pieces = self._own_pieces(request)
        if request.splits:
            # No rank knows what the others send to each other.
            most = torch.tensor([pieces], device=self.device)
            # No call of the program's has this shape, so none can be taken for it.
            vote = Request("all_reduce", [most], [most], (), op="max", timeout=request.timeout)
            self.communicator.run(vote, self._operands(most, most, None))
            pieces = int(most)
        return pieces

    def _cut(
        self, request: Request, side: int, flats: list[Tensor], pieces: int
    ) -> list[list[Tensor]]:
        """For each piece, its slice of each part."""
        if pieces == 1 or not flats:
            return [flats] * pieces
        parts = flats if len(flats) > 1 else flats[0].split_with_sizes(self._lengths(request, side))
        step = self._step(request)
        return [[part[k * step : (k + 1) * step] for part in parts] for k in range(pieces)]

    def _buffer(self, parts: list[Tensor], is_async: bool) -> Tensor:
        # A device can't copy to or from ordinary pages in the background.
        pins = is_async and not self.is_on_card and torch.accelerator.is_available()
        length = sum(part.numel() for part in parts)
        return torch.empty(length, dtype=parts[0].dtype, device=self.device, pin_memory=pins)

    def _pack(self, parts: list[Tensor], factor: float | None, is_async: bool) -> Tensor | None:
        if not parts:
            return None
        if factor is not None:
            parts = [part * factor for part in parts]
        if len(parts) == 1 and self._reaches(parts[0]):
            return parts[0]
        buffer = self._buffer(parts, is_async)
        for room, part in zip(_split(buffer, parts), parts, strict=True):
            room.copy_(part, non_blocking=is_async)
        return buffer


def _is_flat(tensor: Tensor) -> bool:
    """Whether it has a view with one dimension."""
    return tensor.dim() <= 1 or tensor.is_contiguous()


def _split(buffer: Tensor, parts: list[Tensor]) -> Sequence[Tensor]:
    return buffer.split_with_sizes([part.numel() for part in parts])
