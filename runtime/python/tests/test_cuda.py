"""CUDA arrays, on the driver's stand-in. It ends the process if two streams race for some bytes."""

import contextlib
import os
import signal
from ctypes import c_uint64, c_void_p

import numpy as np
import pytest
from support import data, same, total

import allfold

if "ALLFOLD_CUDA_RIG" not in os.environ:
    pytest.skip("these run under tests/cuda-rig/run", allow_module_level=True)

from cuda_array import DRIVER, EXPORTS, CudaArray, Stream


@pytest.fixture(scope="module")
def streams():
    return [Stream(0), Stream(1)]


@pytest.fixture(scope="module")
def mixed():
    with allfold.Group(devices="cuda:0,cuda:1,cpu", timeout=30) as group:
        yield group


@contextlib.contextmanager
def stalled(stream, handle, gate):
    stream.call("allfold_cuda_rig_stall", c_void_p(handle), c_uint64(gate))
    try:
        yield
    finally:
        DRIVER.allfold_cuda_rig_release(c_uint64(gate))


@pytest.mark.parametrize("size", [7, 300_000])
@pytest.mark.parametrize("is_started", [False, True])
def test_a_call_is_ordered_with_the_arrays_own_stream(mixed, streams, size, is_started):
    def work(rank):
        x = data(rank.index, size, np.uint32)
        if rank.index == 2:
            rank.all_reduce(x)
            return x + 100
        x = CudaArray(streams[rank.index], x)
        x.add(10)
        rank.start().all_reduce(x).wait() if is_started else rank.all_reduce(x)
        x.add(100)
        return x.to_numpy()

    same(mixed.run(work), [total(size, np.uint32) + 120] * 3)
    mixed.synchronize()
    assert EXPORTS == {}


@pytest.mark.parametrize("view", [lambda x: x[1:3], lambda x: x[::-1, 1:4], lambda x: x.T[::2]])
def test_a_view_is_reduced_and_its_neighbours_stay(mixed, streams, view):
    hosts = [data(i, (4, 5), np.uint32) for i in range(3)]
    xs = [CudaArray(streams[i], hosts[i], view) for i in range(2)]
    mixed.all_reduce([*xs, view(hosts[2])])
    for x, expected in zip(xs, hosts, strict=False):
        view(expected)[...] = view(total((4, 5), np.uint32))
        x.add(1)
        same(x.to_numpy(), expected + 1)


def test_a_cuda_rank_takes_host_arrays(mixed):
    xs = [data(i, 1000) for i in range(3)]
    mixed.all_reduce(xs)
    same(xs, [total(1000)] * 3)


def test_an_array_on_another_device_is_an_error_on_every_rank(mixed, streams):
    def work(rank, culprit):
        x = data(0, 4, np.uint32)
        with pytest.raises(allfold.InvalidError, match=f"rank {culprit}: .* on CUDA device 0"):
            rank.all_reduce(CudaArray(streams[0], x) if rank.index == culprit else x)

    mixed.run(lambda rank: (work(rank, 1), work(rank, 2)))


def test_a_call_on_adopted_streams_is_ordered_with_them(streams):
    with allfold.Group(streams=[(0, streams[0]), (1, streams[1].handle.value)]) as group:
        assert [rank.stream for rank in group.ranks] == [it.handle.value for it in streams]
        xs = [CudaArray(streams[i], data(i, 1000, np.uint32)) for i in range(2)]
        for x in xs:
            x.add(10)
        group.all_reduce(xs)
        for x in xs:
            x.add(100)
            same(x.to_numpy(), total(1000, np.uint32, ranks=[0, 1]) + 120)


def test_wrapped_arrays_make_a_sharded_one(streams):
    with allfold.Group(devices="cuda:0,cuda:1") as group:
        xs = [CudaArray(streams[i], data(i, 5000, np.uint32)) for i in range(2)]
        xs[1].add(1)
        shards = [rank.wrap(x) for rank, x in zip(group.ranks, xs, strict=True)]
        assert shards[1][2:].device_ptr == xs[1].address.value + 8
        assert group.join(shards).sum() == total(5000, ranks=[0, 1]).sum() + 5000


WAITS = {
    1: lambda group, xs: xs.to_numpy(),
    2: lambda group, xs: xs.sum(),
    3: lambda group, xs: group.barrier(),
    4: lambda group, xs: group.all_reduce([np.ones(4), np.ones(4)]),
}


@pytest.mark.parametrize("gate", WAITS)
def test_a_signal_ends_a_wait_for_a_stuck_device(streams, gate):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with allfold.Group(devices="cuda:0,cpu", timeout=20) as group:
        xs = group.shard(np.ones(100_000))
        xs.sum()
        with stalled(streams[0], group.ranks[0].stream, gate):
            # The timer's second round shows how long the wait went on.
            signal.setitimer(signal.ITIMER_REAL, 0.2, 60)
            with pytest.raises(KeyboardInterrupt):
                WAITS[gate](group, xs)
            assert signal.setitimer(signal.ITIMER_REAL, 0)[0] > 59
    signal.signal(signal.SIGALRM, previous)
