"""Each call of `torch.distributed` gives exactly the right values, wherever the tensors are."""

import inspect
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp
from torch_jobs import SETTINGS, Me, job, same

# On the emulated device, the last takes several pieces.
LENGTHS = (0, 1, 7, 2500)


def values(rank: int, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Floats of many magnitudes, so that a sum in another order has other bits."""
    generator = torch.Generator().manual_seed(rank)
    if dtype.is_floating_point or dtype.is_complex:
        scale = 2.0 ** torch.randint(-3, 4, shape, generator=generator)
        kind = torch.complex128 if dtype.is_complex else torch.float64
        return (torch.randn(shape, generator=generator, dtype=kind) * scale).to(dtype)
    return torch.randint(0, 2 if dtype == torch.bool else 6, shape, generator=generator).to(dtype)


def fold(parts: Sequence[Tensor], op: Callable[[Tensor, Tensor], Tensor] = torch.add) -> Tensor:
    """The documented order."""
    if len(parts) == 1:
        return parts[0]
    half = 1 << ((len(parts) - 1).bit_length() - 1)
    return op(fold(parts[:half], op), fold(parts[half:], op))


def call(function: Any, is_async: bool, *args: Any, **kwargs: Any) -> None:
    work = function(*args, **kwargs, async_op=is_async)
    if is_async:
        assert work.wait()
        assert work.is_completed()


@job(3, SETTINGS)
def test_each_collective_in_each_form(me: Me) -> None:
    rank, ranks = me.rank, range(me.size)
    for n, is_async in [(n, is_async) for n in LENGTHS for is_async in (False, True)]:
        each = [values(it, n) for it in ranks]
        rows = [values(it, me.size, n) for it in ranks]

        def blank(*shape: int) -> Tensor:
            return me.put(torch.full(shape, torch.nan))

        call(dist.all_reduce, is_async, x := me.put(each[rank]))
        same(x, fold(each))
        call(dist.reduce, is_async, x := me.put(each[rank]), 2)
        same(x, fold(each) if rank == 2 else each[rank])
        call(dist.broadcast, is_async, x := me.put(each[rank]), 1)
        same(x, each[1])

        call(dist.all_gather_into_tensor, is_async, x := blank(me.size * n), me.put(each[rank]))
        same(x, torch.cat(each))
        call(dist.all_gather, is_async, xs := [blank(n) for _ in ranks], me.put(each[rank]))
        same(torch.stack([x.cpu() for x in xs]), torch.stack(each))
        xs = [blank(n) for _ in ranks] if rank == 2 else []
        call(dist.gather, is_async, me.put(each[rank]), xs, 2)
        for x, expected in zip(xs, each, strict=False):
            same(x, expected)
        if hasattr(dist, "gather_single"):
            x = blank(me.size * n if rank == 0 else 0)
            call(dist.gather_single, is_async, me.put(each[rank]), x, 0)
            same(x, torch.cat(each) if rank == 0 else torch.empty(0))

        parts = [me.put(row) for row in rows[rank]]
        call(dist.scatter, is_async, x := blank(n), parts if rank == 0 else None, 0)
        same(x, rows[0][rank])
        call(dist.reduce_scatter, is_async, x := blank(n), parts)
        same(x, fold(rows)[rank])
        call(dist.reduce_scatter_tensor, is_async, x := blank(n), me.put(rows[rank].flatten()))
        same(x, fold(rows)[rank])

        column = torch.stack([rows[it][rank] for it in ranks])
        call(dist.all_to_all_single, is_async, x := blank(me.size, n), me.put(rows[rank]))
        same(x, column)
        call(dist.all_to_all, is_async, xs := [blank(n) for _ in ranks], parts)
        same(torch.stack([x.cpu() for x in xs]), column)
        call(dist.barrier, is_async)


@job(3, ("host",))
def test_8_bit_floats_accumulate_in_float32(me: Me) -> None:
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        each = [values(it, 2500, dtype=dtype) for it in range(me.size)]
        dist.all_reduce(x := me.put(each[me.rank]))
        same(x.float(), fold([it.float() for it in each]).to(dtype).float())


@job(3, ("host", "machines", "cards", "cards-and-host"))
def test_tensors_of_many_chunks(me: Me) -> None:
    each = [values(it, 3, 1_000_003) for it in range(me.size)]
    dist.all_to_all_single(x := me.put(torch.zeros(3, 1_000_003)), own := me.put(each[me.rank]))
    same(x, torch.stack([theirs[me.rank] for theirs in each]))
    dist.all_reduce(own)
    same(own, fold(each))


@job(2, ("host", "emulated"))
def test_a_call_keeps_its_tensor_for_as_long_as_it_runs(me: Me) -> None:
    x = me.put(torch.ones(5000))
    is_kept = weakref.ref(x)
    if me.rank == 0:
        dist.all_reduce(x, async_op=True)
        del x
        assert is_kept() is not None
    me.meet("dropped")
    if me.rank == 1:
        dist.all_reduce(x, async_op=True).get_future().wait()
        same(x, torch.full((5000,), 2.0))
        del x
    for _ in range(5000):
        dist.all_reduce(kept := torch.tensor(is_kept() is not None))
        if not kept:
            break
        time.sleep(0.001)
    assert not kept


@job(3, SETTINGS)
def test_parts_may_differ_in_length(me: Me) -> None:
    rank, ranks = me.rank, range(me.size)
    lengths = [1700, 0, 3]
    each = [values(it, lengths[it]) for it in ranks]
    dist.all_gather(xs := [me.put(torch.zeros(n)) for n in lengths], me.put(each[rank]))
    same(torch.cat([x.cpu() for x in xs]), torch.cat(each))

    whole = [values(it, sum(lengths)) for it in ranks]
    parts = [me.put(part) for part in whole[rank].split(lengths)]
    dist.reduce_scatter(x := me.put(torch.zeros(lengths[rank])), parts)
    same(x, fold(whole).split(lengths)[rank])

    # Rank 1 does not know that two others need several pieces.
    rows = [[0, 2, 900], [0, 0, 1], [5, 0, 0]]
    sent = [values(it, sum(rows[it]), 3) for it in ranks]
    expected = [sent[it].split(rows[it])[rank] for it in ranks]
    received = [len(part) for part in expected]
    x = me.put(torch.zeros(sum(received), 3))
    dist.all_to_all_single(x, me.put(sent[rank]), received, rows[rank])
    same(x, torch.cat(expected))
    xs = [me.put(torch.zeros_like(part)) for part in expected]
    dist.all_to_all(xs, [me.put(part) for part in sent[rank].split(rows[rank])])
    same(torch.cat([x.cpu() for x in xs]), torch.cat(expected))


@job(3, SETTINGS)
def test_each_type_and_operation(me: Me) -> None:
    ranks = range(me.size)

    def check(each: list[Tensor], op: Any, expected: Tensor) -> None:
        dist.all_reduce(x := me.put(each[me.rank]), op)
        same(x, expected)

    arithmetic: Any = {
        ReduceOp.SUM: torch.add,
        ReduceOp.PRODUCT: torch.mul,
        ReduceOp.MIN: torch.minimum,
        ReduceOp.MAX: torch.maximum,
    }
    bitwise: Any = {
        ReduceOp.BAND: torch.bitwise_and,
        ReduceOp.BOR: torch.bitwise_or,
        ReduceOp.BXOR: torch.bitwise_xor,
    }
    for dtype in (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
        each = [values(it, 300, dtype=dtype) for it in ranks]
        for op, combine in (arithmetic | bitwise).items():
            check(each, op, fold(each, combine))
        if dtype != torch.bool:
            check(each, ReduceOp.AVG, fold(each) // me.size)
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        each = [values(it, 300, dtype=dtype) for it in ranks]
        wide = [it.to(torch.promote_types(dtype, torch.float32)) for it in each]
        for op, combine in arithmetic.items():
            check(each, op, fold(wide, combine).to(dtype))
        check(each, ReduceOp.AVG, (fold(wide) / me.size).to(dtype))
    each = [values(it, 300, dtype=torch.complex64) for it in ranks]
    check(each, ReduceOp.SUM, fold(each))

    each = [values(it, me.size * 900) for it in ranks]
    scaled = fold([part * (it + 0.5) for it, part in enumerate(each)])
    for factor in (me.rank + 0.5, torch.tensor(me.rank + 0.5)):
        premul_sum = dist._make_nccl_premul_sum(factor)
        check(each, premul_sum, scaled)
        x, own = me.put(torch.zeros(900)), me.put(each[me.rank])
        dist.reduce_scatter_tensor(x, own, premul_sum)
        same(x, scaled.view(me.size, -1)[me.rank])
        same(own, each[me.rank])

    for dtype in (torch.float8_e4m3fn, torch.complex128, torch.bool):
        dist.broadcast(x := me.put(values(me.rank, 50, dtype=dtype)), 0)
        same(x.cpu().view(torch.uint8), values(0, 50, dtype=dtype).view(torch.uint8))


@job(3, SETTINGS)
def test_views_leave_their_neighbours_alone(me: Me) -> None:
    ranks = range(me.size)
    views: list[Callable[[Tensor], Tensor]] = [
        lambda x: x[:, 1:40:3],
        lambda x: x[:, 5],
        lambda x: x[3:50].t(),
        lambda x: x[7:9],
        lambda x: x[2, 2],
    ]
    each = [values(it, 60, 45) for it in ranks]
    for view, is_async in [(view, is_async) for view in views for is_async in (False, True)]:
        for name, result in (("all_reduce", fold(each)), ("broadcast", each[0])):
            x, expected = me.put(each[me.rank]), each[me.rank].clone()
            call(getattr(dist, name), is_async, view(x), *([0] if name == "broadcast" else []))
            view(expected).copy_(view(result))
            same(x, expected)
        xs = [me.put(torch.zeros(60, 45)) for _ in ranks]
        call(dist.all_gather, is_async, [view(x) for x in xs], view(me.put(each[me.rank])))
        for x, theirs in zip(xs, each, strict=True):
            view(expected := torch.zeros(60, 45)).copy_(view(theirs))
            same(x, expected)

    # An input may be its rank's own part of the output, and the other way round.
    x = me.put(each[me.rank])
    own = x[me.rank * 20 :][:20]
    dist.reduce_scatter_tensor(own, x)
    dist.all_gather_into_tensor(x, own)
    same(x, fold(each))


@job(2)
def test_tensors_that_are_not_plain(me: Me) -> None:
    each = [values(it, 4, 6, dtype=torch.complex64) for it in range(me.size)]
    dist.group.WORLD.allreduce(x := each[me.rank].clone().conj()).wait()
    same(x, fold(each).conj())

    weight = torch.nn.Parameter(torch.ones(4, 6))
    loss = (weight * weight).sum()
    dist.all_reduce(weight.t())
    same(weight.detach(), torch.full((4, 6), 2.0))
    # This raises if the call has counted as a change in place.
    loss.backward()  # type: ignore[no-untyped-call]

    with torch.inference_mode():
        dist.all_reduce((x := torch.ones(4, 6)).t(), async_op=True).wait()
    same(x, torch.full((4, 6), 2.0))

    dense = [values(it, 5, 3) * (torch.arange(5) % (it + 2) == 0)[:, None] for it in range(me.size)]
    dist.all_reduce(x := dense[me.rank].to_sparse(1))
    same(x.to_dense(), fold(dense))


@job(3, SETTINGS)
def test_started_calls_run_in_order_as_on_a_stream(me: Me) -> None:
    x, total = me.put(torch.ones(50, 60)), me.put(torch.zeros(me.size * 50, 60))
    works = [dist.all_reduce(view, async_op=True) for view in (x, x, x.t(), x)]
    works.append(dist.all_gather_into_tensor(total, x, async_op=True))
    dist.all_reduce(total)
    assert all(work.is_completed() for work in works)
    same(total, torch.full(total.shape, 3.0**5))

    xs = [me.put(torch.full((n,), 1.0)) for n in range(200)]
    for work in reversed([dist.all_reduce(x, async_op=True) for x in xs]):
        work.wait()
    same(torch.cat([x.cpu() for x in xs]), torch.full((sum(range(200)),), 3.0))


@job(3, SETTINGS)
def test_coalesced_calls(me: Me) -> None:
    xs = [me.put(torch.ones(3)), me.put(torch.ones(2, 900, dtype=torch.int64))]
    dist.all_reduce_coalesced(xs[:1])  # type: ignore[no-untyped-call]
    with dist._coalescing_manager(device=me.device, async_ops=True) as manager:
        for x in xs:
            dist.all_reduce(x)
        dist.broadcast(y := me.put(torch.tensor(me.rank)), 2, async_op=True)
    manager.wait()  # type: ignore[no-untyped-call]
    same(xs[0], torch.full((3,), 9.0))
    same(xs[1], torch.full((2, 900), 3))
    same(y, torch.tensor(2))

    own = [me.put(values(me.rank, n)) for n in (2, 5)]
    lists = [[me.put(torch.zeros(n)) for n in (2, 5)] for _ in range(me.size)]
    dist.all_gather_coalesced(lists, own)  # type: ignore[no-untyped-call]
    for rank, (short, long) in enumerate(lists):
        same(short, values(rank, 2))
        same(long, values(rank, 5))


@job(3, SETTINGS)
def test_sends_pair_up_by_tag_and_then_in_order(me: Me) -> None:
    after, before = (me.rank + 1) % me.size, (me.rank - 1) % me.size
    tags = [7, 0, 7, 3, 0, 7]
    # Every other one is strided, and so needs a thread. That must not let a later one pass.
    sent = [me.put(values(10 * me.rank + k, 40, 40)) for k in range(len(tags))]
    sends = [dist.isend(x.t() if k % 2 else x, after, tag=tags[k]) for k, x in enumerate(sent)]
    for k in sorted(range(len(tags)), key=tags.__getitem__):
        x = me.put(torch.zeros(1600))
        assert dist.recv(x, before, tag=tags[k]) == before
        expected = values(10 * before + k, 40, 40)
        same(x, (expected.t() if k % 2 else expected).flatten())
    assert all(send and send.wait() for send in sends)

    xs = [me.put(torch.zeros(2000)) for _ in range(me.size)]
    receives = [dist.P2POp(dist.irecv, x, peer) for peer, x in enumerate(xs)]
    own = me.put(values(me.rank, 2000))
    for work in dist.batch_isend_irecv(
        receives + [dist.P2POp(dist.isend, own, peer) for peer in range(me.size)]
    ):
        work.wait()
    for peer, x in enumerate(xs):
        same(x, values(peer, 2000))


@job(3, SETTINGS)
def test_a_receive_from_any_rank_says_which(me: Me) -> None:
    if me.rank != 0:
        for k in range(3):
            dist.send(me.put(torch.full((2000,), 10.0 * me.rank + k)), 0, tag=5)
        return
    xs = [me.put(torch.zeros(2000)) for _ in range(6)]
    works: list[Any] = [dist.irecv(x, tag=5) for x in xs[:5]]
    senders = [work.wait() and work._source_rank() for work in works] + [dist.recv(xs[5], tag=5)]
    assert sorted(senders) == [1, 1, 1, 2, 2, 2]
    for k, (sender, x) in enumerate(zip(senders, xs, strict=True)):
        same(x, torch.full((2000,), 10.0 * sender + senders[:k].count(sender)))


@job(3, SETTINGS)
def test_objects(me: Me) -> None:
    everyone = [{"rank": it, "text": "x" * 5000 * it} for it in range(me.size)]
    own, found = everyone[me.rank], [None] * me.size
    dist.all_gather_object(found, own)
    assert found == everyone
    gathered = [None] * me.size if me.rank == 1 else None
    dist.gather_object(own, gathered, 1)
    assert gathered == (everyone if me.rank == 1 else None)
    dist.broadcast_object_list(one := [own], 2)
    assert one == [everyone[2]]
    dist.scatter_object_list(one, everyone if me.rank == 0 else None, 0)
    assert one == [own]
    if me.rank == 2:
        dist.send_object_list([own], 0)
    elif me.rank == 0:
        assert (dist.recv_object_list(one, 2), one) == (2, [everyone[2]])


@job(3, SETTINGS)
def test_a_futures_callback_may_wait_for_another_call(me: Me) -> None:
    def again(future: Any, depth: int) -> Any:
        if depth == 0:
            return future.value()[0]
        inner = dist.all_reduce(future.value()[0], async_op=True).get_future()
        return inner.then(lambda it: again(it, depth - 1)).wait()

    work = dist.all_reduce(me.put(torch.ones(2000)), async_op=True)
    same(work.get_future().then(lambda it: again(it, 3)).wait(), torch.full((2000,), 81.0))


@job(2)
def test_many_futures_take_few_threads(me: Me) -> None:
    if me.rank == 1:
        me.meet("started")
    futures = [dist.all_reduce(torch.ones(1) * k, async_op=True).get_future() for k in range(300)]
    if me.rank == 0:
        assert threading.active_count() < 5
        me.meet("started")
    same(torch.cat([future.wait()[0] for future in futures]), 2 * torch.arange(300.0))


@job(4, SETTINGS)
def test_only_members_make_a_group(me: Me) -> None:
    # One has connections of its own, and one shares the default group's.
    for members, timeout in (([1, 2, 3], timedelta(seconds=59)), ([0, 3], None)):
        if me.rank in members:
            group = dist.new_group(members, timeout, use_local_synchronization=True)
            dist.all_reduce(x := me.put(torch.full((2000,), 2.0**me.rank)), group=group)
            same(x, torch.full((2000,), sum(2.0**it for it in members)))
            dist.broadcast(x := me.put(torch.tensor([me.rank])), 3, group=group)
            same(x, torch.tensor([3]))
            dist.destroy_process_group(group)

    # Groups that overlap, with their calls in another order on each rank.
    groups = [
        dist.new_group(members) for members in ([0, 1, 2], [1, 2, 3], [0, 1, 2], [me.size - 1])
    ]
    groups = [group for group in groups if isinstance(group, dist.ProcessGroup)]
    turned = groups[me.rank % 2 :] + groups[: me.rank % 2]
    xs = [me.put(torch.ones(2000)) for _ in turned]
    for work in [
        dist.all_reduce(x, group=g, async_op=True) for x, g in zip(xs, turned, strict=True)
    ]:
        work.wait()
    for x, group in zip(xs, turned, strict=True):
        same(x, torch.full((2000,), float(group.size())))


@job(3, init=False)
def test_a_group_within_a_job_of_gloos(me: Me) -> None:
    dist.init_process_group("gloo", f"file://{me.folder}/store", None, me.size, me.rank)
    group = dist.new_group([0, 2], backend="allfold")
    if me.rank != 1:
        dist.all_reduce(x := torch.tensor([2.0**me.rank]), ReduceOp.AVG, group)
        same(x, torch.tensor([2.5]))
    dist.barrier()


@job(3)
def test_a_group_keeps_the_order_of_its_ranks(me: Me) -> None:
    options: Any = {"sort_ranks": False}
    if options.keys() - inspect.signature(dist.new_group).parameters:
        options = {}
    group = dist.new_group([2, 0, 1], **options)
    dist.all_gather_into_tensor(x := torch.zeros(3), torch.tensor([float(me.rank)]), group)
    same(x, torch.tensor([2.0, 0, 1] if options else [0.0, 1, 2]))


@job(2)
def test_the_short_forms_of_the_group_itself(me: Me) -> None:
    group: Any = dist.group.WORLD
    group.allreduce(x := torch.tensor([me.rank + 1]), ReduceOp.MAX).wait()
    group.allreduce([x]).wait()
    same(x, torch.tensor([4]))
    group.reduce(x, 1, ReduceOp.PRODUCT).wait()
    assert group.broadcast(x, 1).result() == [torch.tensor([16])]
    group.allgather(xs := [x * 0, x * 0], x + me.rank).wait()
    group.reduce_scatter(x, xs, ReduceOp.SUM).wait()
    same(x, torch.tensor([32 + 2 * me.rank]))
    group.barrier().wait()
    assert (group.name(), dist.get_backend(), group.group_name) == ("allfold", "allfold", "0")


@job(1)
def test_a_job_of_one_process(me: Me) -> None:
    dist.all_reduce(x := torch.ones(3), ReduceOp.AVG)
    dist.all_gather(xs := [torch.zeros(3)], x)
    same(xs[0], torch.ones(3))
