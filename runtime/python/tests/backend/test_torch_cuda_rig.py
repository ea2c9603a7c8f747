"""The native half on the stand-in for the CUDA driver: `tests/cuda-rig/run 2 pytest THIS_FILE`.

The stand-in ends a process in which two streams touch memory with nothing to order them.
"""

import ctypes
import os
from ctypes import byref, c_size_t, c_uint64, c_void_p
from datetime import timedelta
from typing import Any

import numpy as np
import pytest
from torch_jobs import Me, job

import allfold
from allfold.torch._backend import Communicator
from allfold.torch._request import Request

LIBRARY = os.environ.get("ALLFOLD_CUDA_RIG_LIBRARY")

pytestmark = pytest.mark.skipif(not LIBRARY, reason="it runs under tests/cuda-rig/run")


class Card:
    """What PyTorch would do on a card."""

    def __init__(self, ordinal: int) -> None:
        self.driver, self.ordinal, context = ctypes.CDLL(LIBRARY), ordinal, c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), ordinal)
        self.call("cuCtxSetCurrent", context)

    def call(self, name: str, *arguments: Any) -> None:
        assert self.driver[name](*arguments) == 0, name

    def stream(self) -> int:
        self.call("cuStreamCreate", byref(stream := c_void_p()), 1)
        return stream.value or 0

    def allocate(self, words: int) -> int:
        self.call("cuMemAlloc_v2", byref(address := c_uint64()), c_size_t(4 * words))
        return address.value

    def fill(self, stream: int, address: int, words: int, value: int) -> None:
        self.call("cuMemsetD32Async", c_uint64(address), value, c_size_t(words), c_void_p(stream))

    def read(self, stream: int, address: int, words: int) -> set[int]:
        host, size = np.empty(words, np.uint32), c_size_t(4 * words)
        target = c_void_p(host.ctypes.data)
        self.call("cuMemcpyDtoHAsync_v2", target, c_uint64(address), size, c_void_p(stream))
        self.call("cuStreamSynchronize", c_void_p(stream))
        return set(host.tolist())


def join(me: Me, ordinal: int | None) -> Communicator:
    return Communicator((str(me.folder / "job"), me.rank, me.size), ordinal, timedelta(0, 60), None)


def all_reduce(words: int) -> Request:
    return Request("all_reduce", (), (), [words], dtype="u32")


@job(3, init=False)
def test_each_call_is_ordered_with_its_own_stream_and_with_no_other(me: Me) -> None:
    """Ranks 0 and 1 have a card each, and rank 2 has host memory."""
    card = Card(me.rank) if me.rank < 2 else None
    communicator = join(me, card and card.ordinal)
    sizes = [(words, blocks) for words in (1, 1000, 600_000) for blocks in (True, False)]
    if card is None:
        for words, _ in sizes:
            host = np.full(words, 100, np.uint32)
            memory = host.ctypes.data, host.nbytes
            communicator.run(all_reduce(words), (memory, memory, None, None, host))
            assert set(host.tolist()) == {103}
        return communicator.close(timedelta(0))

    streams, unrelated = [0, card.stream(), card.stream()], card.stream()
    # A wait for the whole device would never end.
    card.call("allfold_cuda_rig_stall", c_void_p(unrelated), c_uint64(1))
    for turn, (words, blocks) in enumerate(sizes):
        before, after = streams[turn % 3], streams[(turn + (not blocks)) % 3]
        address = card.allocate(words)
        card.call("allfold_cuda_rig_delay", c_void_p(before), c_uint64(20_000))
        card.fill(before, address, words, me.rank + 1)
        operands = (address, 4 * words), (address, 4 * words), None, before, card
        if blocks:
            communicator.run(all_reduce(words), operands)
        else:
            call = communicator.start(all_reduce(words), operands)
            assert call is not None
            call.wait(None, after)
        assert card.read(after, address, words) == {103}
    assert card.driver.allfold_cuda_rig_count(c_size_t(card.ordinal), b"device syncs") == 0
    card.driver.allfold_cuda_rig_release(c_uint64(1))
    communicator.close(timedelta(0))


@job(2, init=False)
def test_a_capturing_stream_or_foreign_memory_is_refused_on_every_rank(me: Me) -> None:
    card = Card(me.rank)
    communicator, stream, address = join(me, me.rank), card.stream(), card.allocate(8)

    def reduce(address: int) -> None:
        communicator.run(all_reduce(8), ((address, 32), (address, 32), None, stream, card))

    card.fill(stream, address, 8, 5)
    host = np.zeros(8, np.uint32)
    with pytest.raises(allfold.InvalidError, match=r"rank 1.* no memory that CUDA knows"):
        reduce(host.ctypes.data if me.rank == 1 else address)
    if me.rank == 1:
        card.driver.allfold_cuda_rig_set(b"capturing=yes")
    with pytest.raises(allfold.InvalidError, match=r"rank 1.* capturing a graph"):
        reduce(address)
    card.driver.allfold_cuda_rig_set(b"capturing=no")
    reduce(address)
    communicator.run(Request("barrier", (), ()), (None, None, None, stream, None))
    communicator.release_to(other := card.stream())
    assert card.read(other, address, 8) == {10}
    communicator.close(timedelta(0))
