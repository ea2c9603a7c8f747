"""Carries a group's bytes between machines, over Gloo.

Gloo tells of a message, and of a peer's end, only to a thread that waits for that peer. So each
peer has a thread for each direction, which sleeps without the GIL.

A receiver must know a message's size. So a piece goes as a head of a fixed size, which has its
length and its first bytes, and then as the rest if there is any. An empty piece is the last, and is
answered with one, which ends the threads on both sides.
"""

import contextlib
import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from allfold import ConfigError
from allfold.torch._backend import Relay
from allfold.torch._options import HOST

_LENGTH_BYTES = 8
_HEAD_BYTES = 8 << 10
_PIECE_BYTES = 2 << 20

# A line may be quiet for any time. allfold keeps the deadlines.
_FOREVER = timedelta(days=3650)


class _Piece:
    """One thread's buffer."""

    def __init__(self) -> None:
        self._bytes = torch.empty(_PIECE_BYTES, dtype=torch.uint8, device=HOST)
        self.head = self._bytes[:_HEAD_BYTES].zero_()
        self.length = self.head.numpy()[:_LENGTH_BYTES].view("<u8")
        self.address = self._bytes.data_ptr() + _LENGTH_BYTES

    def rest(self) -> list[torch.Tensor]:
        end = _LENGTH_BYTES + int(self.length[0])
        return [self._bytes[_HEAD_BYTES:end]] if end > _HEAD_BYTES else []


class Carrier:
    """Connects to all other ranks, and then serves `relay` until its group is gone."""

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        if not dist.is_gloo_available():
            raise ConfigError("the processes can't all share memory, and this PyTorch has no Gloo")
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.relay = Relay(rank, size)
        self._threads = [
            threading.Thread(target=work, args=(peer,), name="allfold gloo", daemon=True)
            for peer in range(size)
            if peer != rank
            for work in (self._send, self._receive)
        ]
        for thread in self._threads:
            thread.start()

    def join(self, patience: timedelta) -> None:
        """Waits until the last bytes of a closed group have arrived."""
        until = time.monotonic() + patience.total_seconds()
        for thread in self._threads:
            thread.join(max(0, until - time.monotonic()))

    def _send(self, peer: int) -> None:
        piece, length = _Piece(), None
        # The other thread reports a broken line, once it has passed on all that came before.
        with contextlib.suppress(RuntimeError):
            while length != 0:
                length = self.relay.take(peer, piece.address, _PIECE_BYTES - _LENGTH_BYTES)
                piece.length[0] = length
                sends = [self._gloo.send([part], peer, 0) for part in (piece.head, *piece.rest())]
                for send in sends:
                    send.wait(_FOREVER)

    def _receive(self, peer: int) -> None:
        piece = _Piece()
        with contextlib.suppress(RuntimeError):
            while True:
                self._gloo.recv([piece.head], peer, 0).wait(_FOREVER)
                length = int(piece.length[0])
                if not 0 < length <= _PIECE_BYTES - _LENGTH_BYTES:
                    break
                for part in piece.rest():
                    self._gloo.recv([part], peer, 0).wait(_FOREVER)
                self.relay.give(peer, piece.address, length)
        self.relay.hang_up(peer)
