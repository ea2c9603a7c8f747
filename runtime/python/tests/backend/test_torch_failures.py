"""What goes wrong is an exception that says what and where, and never a hang."""

import inspect
import os
import signal
import threading
import time
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel
from torch_jobs import SETTINGS, Me, job, same

import allfold

SHORT = timedelta(seconds=0.3)
APART = ("host", "machines")


def goes_on(me: Me, group: Any = None) -> None:
    dist.all_reduce(x := me.put(torch.ones(3000)), group=group)
    same(x, torch.full((3000,), float(dist.get_world_size(group))))


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


@job(3, SETTINGS)
def test_a_mismatch_is_an_exception_on_every_rank_with_both_shapes(me: Me) -> None:
    is_odd = me.rank == 2
    # On the emulated device, the last pair has different numbers of pieces.
    for usual, odd in (([4], [6]), ([2, 3], [3, 2]), ([10], [70, 100])):
        for is_async in (False, True):
            x = me.put(torch.ones(odd if is_odd else usual))
            with pytest.raises(allfold.MismatchError) as caught:
                dist.all_reduce(x, async_op=is_async).wait()
            both = f"rank 0 passed f32 of shape {usual}, rank 2 passed f32 of shape {odd}"
            assert both in str(caught.value)
            same(x, torch.ones(x.shape))
    x = me.put(torch.ones(3))
    with pytest.raises(allfold.MismatchError, match=r"rank 0 passed f32.* rank 2 passed i32"):
        dist.all_reduce(me.put(torch.ones(3, dtype=torch.int32)) if is_odd else x)
    with pytest.raises(allfold.MismatchError, match="rank 0 called all_reduce, rank 2 called broa"):
        dist.broadcast(x, 0) if is_odd else dist.all_reduce(x)
    with pytest.raises(allfold.MismatchError, match="rank 0 asked for sum, rank 2 asked for max"):
        dist.all_reduce(x, ReduceOp.MAX if is_odd else ReduceOp.SUM)
    with pytest.raises(allfold.MismatchError, match="rank 2 sends 2 elements to rank 0, which ex"):
        dist.all_to_all_single(me.put(torch.ones(3)), x, None, [2, 0, 1] if is_odd else None)
    goes_on(me)


@job(3, SETTINGS)
def test_one_ranks_wrong_argument_fails_on_all(me: Me) -> None:
    is_odd = me.rank == 2
    x, whole = me.put(torch.ones(3)), me.put(torch.zeros(8 if is_odd else 9))
    with pytest.raises(allfold.InvalidError, match=r"rank 2: .* \[8\] does not hold 3 .* \[3\]"):
        dist.all_gather_into_tensor(whole, x)
    with pytest.raises(allfold.InvalidError, match="rank 2: its list has 2 tensors"):
        dist.all_gather([me.put(torch.ones(3)) for _ in range(3 - is_odd)], x)
    with pytest.raises(allfold.InvalidError, match=r"rank 2: ReduceOp.BXOR is not for torch.float"):
        dist.all_reduce(x, ReduceOp.BXOR if is_odd else ReduceOp.SUM, async_op=True).wait()
    with pytest.raises(allfold.InvalidError, match=r"rank 2: .* can't be cut into \[1, 1, 2\]"):
        dist.all_to_all_single(me.put(torch.ones(3)), x, None, [1, 1, 1 + is_odd])
    with pytest.raises(allfold.InvalidError, match=r"rank 2: .* layout torch.sparse_coo"):
        dist.broadcast(torch.ones(3).to_sparse() if is_odd else x, 0)
    with pytest.raises(allfold.InvalidError, match="rank 2: the root is -1"):
        dist.broadcast(x, -1 if is_odd else 0)
    with pytest.raises(allfold.InvalidError, match="rank 2: its output is expanded"):
        dist.all_reduce(torch.ones(1).expand(3) if is_odd else x)
    goes_on(me)


@job(2, init=False)
def test_a_transfer_that_no_one_waits_for_has_no_deadline(me: Me) -> None:
    me.meet("started")
    me.init(seconds=3)
    wide, anyone, strided = torch.zeros(4, 2), torch.zeros(4), torch.ones(4, 2)[:, 0]
    if me.rank == 0:
        works = [dist.irecv(anyone, tag=1), dist.irecv(wide[:, 0], 1, tag=2)]
        works.append(dist.isend(strided, 1, tag=3))
    time.sleep(3.5)
    if me.rank == 1:
        works = [dist.isend(torch.ones(4), 0, tag=1), dist.isend(torch.ones(4), 0, tag=2)]
        works.append(dist.irecv(anyone, 0, tag=3))
    for work in works:
        work.wait()
    same(anyone, torch.ones(4))
    same(wide, torch.tensor([[1.0 - me.rank, 0.0]] * 4))


@job(2)
def test_started_calls_keep_their_order_and_their_memory(me: Me) -> None:
    sparse, whole, other = torch.ones(3).to_sparse(), torch.ones(8), torch.zeros(4)
    big = torch.ones(1 << 24)
    if me.rank == 1:
        me.meet("started")
    works = [dist.all_reduce(big, async_op=True)]
    big.data = torch.zeros(1)
    own, rest = whole.chunk(2)[:: 1 - 2 * me.rank]
    works.append(dist.reduce_scatter_tensor(own, whole, async_op=True))
    works.append(dist.all_gather_into_tensor(other, rest[:2], async_op=True))
    works += [dist.all_reduce(sparse, async_op=True) for _ in range(2)]
    me.meet("started")
    for work in works:
        work.wait()
    same(own, torch.full((4,), 2.0))
    same(other, torch.ones(4))
    same(sparse.to_dense(), torch.full((3,), 4.0))


@job(3, APART, killed=2)
def test_a_killed_rank_is_named(me: Me) -> None:
    goes_on(me)
    me.meet("ready")
    if me.rank == 2:
        die()
    with pytest.raises(allfold.RankLostError, match="rank 2"):
        dist.all_reduce(torch.ones(1 << 20))
    me.meet("told", [0, 1])


@job(3, APART, killed=1)
def test_a_killed_rank_is_named_in_ddp(me: Me) -> None:
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    for _ in range(3):
        model(torch.ones(4)).sum().backward()
    loss = model(torch.ones(4)).sum()
    me.meet("ready")
    if me.rank == 1:
        die()
    with pytest.raises(RuntimeError, match=r"(needs|lost) rank 1"):
        loss.backward()
    me.meet("told", [0, 2])


@job(2, APART, killed=1)
def test_a_receive_from_any_rank_fails_when_none_is_left(me: Me) -> None:
    me.meet("ready")
    if me.rank == 1:
        die()
    with pytest.raises(allfold.RankLostError, match="none is left"):
        dist.recv(torch.ones(1))


@job(3, APART)
def test_an_absent_rank_is_named_in_ddp(me: Me) -> None:
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    loss = model(torch.ones(4)).sum()
    me.meet("ready")
    if me.rank == 0:
        dist.group.WORLD.set_timeout(timedelta(seconds=3))
    # The others hear of the first one's deadline.
    if me.rank != 1:
        with pytest.raises(RuntimeError, match=r"timed out after 3s: ranks? 1.* never started"):
            loss.backward()
    me.meet("told")


@job(4)
def test_a_monitored_barrier_names_all_who_are_missing(me: Me) -> None:
    group: Any = dist.group.WORLD
    # Older versions of the function insist on Gloo.
    insists = "only implemented for GLOO" in inspect.getsource(dist.monitored_barrier)
    barrier = group.monitored_barrier if insists else dist.monitored_barrier
    barrier(timeout=timedelta(seconds=60))
    me.meet("ready")
    if me.rank == 0:
        with pytest.raises(allfold.TimeoutError, match="300ms: ranks 1, 2, 3 never started it"):
            barrier(timeout=SHORT, wait_all_ranks=True)
    me.meet("told")


@job(2, ("host", "emulated"))
def test_a_wait_that_times_out_leaves_the_call_running(me: Me) -> None:
    x = me.put(torch.ones(3))
    if me.rank == 0:
        work = dist.all_reduce(x, async_op=True)
        text = "rank 1 never started it" if me.setting == "host" else "it has not ended"
        with pytest.raises(allfold.TimeoutError, match=text):
            work.wait(SHORT)
        assert not work.is_completed()
    me.meet("late")
    if me.rank == 1:
        work = dist.all_reduce(x, async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    same(x, torch.full((3,), 2.0))


@job(3)
def test_a_group_with_its_own_timeout_fails_alone(me: Me) -> None:
    me.meet("ready")
    group = dist.new_group([1, 2], timedelta(seconds=4))
    if me.rank == 2:
        text = r"4s: rank 0 never started it \(ranks are numbered within the group \[1, 2\]\)"
        with pytest.raises(allfold.TimeoutError, match=text):
            dist.barrier(group)
    goes_on(me)


@job(3, init=False)
def test_a_rank_that_never_comes_is_named_and_a_second_try_is_a_new_job(me: Me) -> None:
    store = dist.FileStore(str(me.folder / "store"), -1)

    def init(timeout: timedelta) -> None:
        dist.init_process_group("allfold", None, timeout, me.size, me.rank, store)

    if me.rank == 0:
        with pytest.raises(allfold.TimeoutError, match="ranks 1, 2 never came"):
            init(SHORT)
    me.meet("first")
    if me.rank != 0:
        with pytest.raises(allfold.TimeoutError, match="rank 0 never came"):
            init(SHORT)
    me.meet("second")
    # The store now has stale keys of each kind, and whoever is first finds them.
    for late in range(me.size):
        time.sleep(0.1 * (me.rank == late))
        init(timedelta(seconds=60))
        goes_on(me)
        dist.destroy_process_group()


@job(2, APART)
def test_an_abort_names_its_rank(me: Me) -> None:
    me.meet("ready")
    if me.rank == 1:
        dist.group.WORLD.abort()
    text = "has been destroyed" if me.rank == 1 else "rank 1 aborted a process group"
    with pytest.raises(allfold.AbortedError, match=text):
        dist.barrier()


@job(2, APART)
def test_destroying_a_group_sends_what_is_pending_and_gives_up_open_receives(me: Me) -> None:
    group = dist.new_group([0, 1])
    dist.irecv(torch.zeros(3), 1 - me.rank, group)
    dist.destroy_process_group(group)
    goes_on(me)
    if me.rank == 0:
        dist.isend(torch.ones(300, 300).t(), 1)
        dist.irecv(torch.zeros(3), 1, tag=1)
        dist.irecv(torch.zeros(3), tag=2)
        me.meet("sent")
    else:
        me.meet("sent")
        time.sleep(0.2)
        dist.recv(x := torch.zeros(300, 300), 0)
        same(x, torch.ones(300, 300))
    dist.destroy_process_group()
    assert "allfold gloo" not in [thread.name for thread in threading.enumerate()]


@job(2)
def test_ctrl_c_ends_a_wait(me: Me) -> None:
    me.meet("ready")
    if me.rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            dist.barrier()
    me.meet("interrupted")


@job(2, APART)
def test_a_forked_child_gets_an_error_and_does_no_harm(me: Me) -> None:
    work = dist.all_reduce(x := torch.ones(8, 8).t(), async_op=True)
    if (child := os.fork()) == 0:
        refused = 0
        for tensor, is_async in ((x, True), (x, False), (torch.ones(1), False)):
            try:
                dist.all_reduce(tensor, async_op=is_async)
            except allfold.InvalidError as error:
                refused += "forked" in str(error)
        dist.destroy_process_group()
        os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    work.wait()
    same(x, torch.full((8, 8), 2.0))
    goes_on(me)
