"""How the tensors of accelerators reach allfold."""

from pathlib import Path
from unittest import mock

import emulated_device
import pytest
import torch
import torch.distributed as dist
from torch_jobs import Me, job, same

import allfold.torch
from allfold.torch._options import place


@job(2, ("emulated",))
def test_a_large_tensor_crosses_in_pieces_that_overlap(me: Me) -> None:
    dist.all_reduce(x := me.put(torch.ones(3 * 1024 + 1)))
    same(x, torch.full(x.shape, 2.0))
    if me.rank == 0:
        # Each piece is on its way down before the one in front of it has been reduced.
        down, up = ("down", 4096), ("up", 4096)
        assert emulated_device.copies == [down, down, up, down, up, ("down", 4), up, ("up", 4)]


@job(2, ("emulated", "cards"))
def test_a_call_is_ordered_with_the_stream_that_is_current(me: Me) -> None:
    streams = torch.get_device_module(me.device)
    first, second = streams.Stream(me.device), streams.Stream(me.device)
    for length, is_async in ((10, False), (10, True), (20_000, False), (20_000, True)):
        with streams.stream(first):
            x = me.put(torch.ones(length))
            if x.is_cuda:
                torch.cuda._sleep(50_000_000)  # type: ignore[no-untyped-call]
            work = dist.all_reduce(x.mul_(3), async_op=is_async)
        with streams.stream(second if is_async else first):
            if is_async:
                work.wait()
            same(x.add_(1), torch.full((length,), 7.0))


@job(2, ("emulated",))
def test_no_other_stream_is_waited_for(me: Me) -> None:
    has_run = []
    emulated_device.current_stream().queue(lambda: has_run.append(True))
    with emulated_device.stream(emulated_device.Stream()):
        dist.all_reduce(x := me.put(torch.ones(5000)))
        same(x, torch.full((5000,), 2.0))
    assert not has_run


@job(2, ("emulated",))
def test_a_copy_that_fails_between_pieces_ends_the_group(me: Me) -> None:
    x, copy = me.put(torch.ones(5000)), torch.Tensor.copy_

    def failing(*arguments: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        if len(emulated_device.copies) == 4:
            raise MemoryError("the device is full")
        return copy(*arguments, non_blocking=non_blocking)

    expected = allfold.AbortedError if me.rank == 1 else MemoryError
    with mock.patch("torch.Tensor.copy_", failing), pytest.raises(expected, match="device is full"):
        dist.all_reduce(x)


def test_only_nvidias_cards_get_a_cuda_rank() -> None:
    options = allfold.torch.Options("cuda:1", piece_bytes=77)
    with mock.patch("torch.version.hip", None):
        assert place(options) == (torch.device("cuda", 1), None)
    with mock.patch("torch.version.hip", "6.4"):
        assert place(options) == (torch.device("cpu"), 77)


@job(2, init=False)
def test_a_job_on_the_host_loads_no_gpu_driver(me: Me) -> None:
    def drivers() -> set[str]:
        words = Path("/proc/self/maps").read_text().split()
        return {it for it in words if any(n in it for n in ("libvulkan", "libEGL", "libcuda.so"))}

    before = drivers()
    me.init()
    dist.all_reduce(torch.ones(1 << 18))
    assert drivers() == before
