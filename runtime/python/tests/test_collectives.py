"""Each call of a rank, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from support import FLOATS, INTEGERS, data, same, total

import allfold

OPS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def here(group, entries):
    """Those of the ranks in this process."""
    return [entries[rank.index] for rank in group.ranks]


@pytest.fixture(params=["blocking", "started", "keyed"])
def call(request):
    """Makes a rank's call by its name, in one of the three forms, and waits for it."""

    def call(rank, name, *arguments, **options):
        if request.param == "blocking":
            return getattr(rank, name)(*arguments, **options)
        start = rank.start(key="layer" if request.param == "keyed" else None)
        return getattr(start, name)(*arguments, **options).wait()

    return call


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_every_type_takes_every_operation(group, dtype):
    def work(rank):
        inputs = np.array([data(i, 37, dtype) for i in range(3)])
        for op, function in (OPS | BITWISE if dtype in INTEGERS else OPS).items():
            x = data(rank.index, 37, dtype)
            rank.all_reduce(x, op)
            same(x, function.reduce(inputs, dtype=dtype))
        x = data(rank.index, 37, dtype)
        rank.all_reduce(x, op="avg")
        same(x, (total(37, np.float64) / 3).astype(dtype))

    group.run(work)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_all_pairs_of_8_bit_floats_round_as_in_ml_dtypes_but_saturate(group, dtype):
    every = np.arange(256, dtype=np.uint8).view(dtype)
    inputs = [np.tile(every, 256), np.repeat(every, 256), np.tile(every[::-1], 256)]
    a, b, c = (x.astype(np.float32) for x in inputs)
    most = float(ml_dtypes.finfo(dtype).max)
    with np.errstate(invalid="ignore"):
        exact = {"sum": a + b + c, "prod": a * b * c, "avg": (a + b + c) / np.float32(3)}

    def work(rank):
        for op, wide in exact.items():
            x = inputs[rank.index].copy()
            rank.all_reduce(x, op)
            wide = np.where(np.isinf(wide), wide, np.clip(wide, -most, most))
            same(x, np.where(np.isnan(wide), np.float32("nan"), wide).astype(dtype))
        own = rank.zeros(256, np.dtype(dtype).name)
        own.write(every)
        same(own.to_numpy(), every)

    group.run(work)


def test_8_bit_tensors_of_torch_are_reduced_in_place(group):
    torch = pytest.importorskip("torch")
    for dtype, most in [(torch.float8_e4m3fn, 448), (torch.float8_e5m2, 57344)]:
        xs = [torch.tensor([1.0, most]).to(dtype) for _ in group.ranks]
        group.all_reduce(xs)
        assert [x.float().tolist() for x in xs] == [[3, most]] * len(xs)


@pytest.mark.parametrize("op", ["sum", "avg"])
def test_each_product_with_a_weight_is_rounded_to_float32(group, call, op):
    weights = [0.7, 0.2, 1.3]
    factors = np.float32(np.array(weights) / (0.7 + 0.2 + 1.3 if op == "avg" else 1))
    inputs = np.random.default_rng(1).standard_normal((3, 6, 5), np.float32)
    a, b, c = inputs * factors[:, None, None]
    expected = a + b + c

    def work(rank):
        weight, own = weights[rank.index], inputs[rank.index]
        x, y, z, part = own.copy(), own.copy(), own.copy(), np.empty((2, 5), np.float32)
        call(rank, "all_reduce", x, op, weight=weight)
        call(rank, "all_reduce_list", [y], op, weight=weight)
        call(rank, "reduce", z, op, 1, weight=weight)
        call(rank, "reduce_scatter", own, part, op, weight=weight)
        same(x, expected)
        same(y, expected)
        same(z, expected if rank.index == 1 else own)
        same(part, np.split(expected, 3)[rank.index])

    group.run(work)
    xs = here(group, inputs.copy())
    group.all_reduce(xs, op, weight=here(group, weights))
    same(xs[-1], expected)


@pytest.mark.parametrize(("wire", "dtype"), [("bf16", ml_dtypes.bfloat16), ("float16", np.float16)])
def test_a_wire_gives_what_arrays_of_its_type_give(group, call, wire, dtype):
    inputs = np.random.default_rng(2).standard_normal((3, 6, 5), np.float32)

    def everything(rank, x, **wire):
        to, source = (rank.index + 1) % 3, (rank.index - 1) % 3
        a, b, c = x.copy(), x.copy(), x.copy()
        call(rank, "all_reduce", a, **wire)
        call(rank, "all_reduce_list", [b], "max", **wire)
        call(rank, "broadcast", c, 1, **wire)
        d, e, f, g, h, i = (np.zeros((rows, 5), x.dtype) for rows in [18, 18, 2, 2, 6, 6])
        call(rank, "all_gather", x, d, **wire)
        call(rank, "gather", x, e, **wire)
        call(rank, "reduce_scatter", x, f, **wire)
        call(rank, "scatter", x, g, **wire)
        call(rank, "all_to_all", x, h, **wire)
        call(rank, "send_receive", x, to, i, source, **wire)
        return np.concatenate([a, b, c, d, e, f, g, h, i]).astype(np.float32)

    def work(rank):
        x = inputs[rank.index]
        same(everything(rank, x, wire=wire), everything(rank, x.astype(dtype)))

    group.run(work)


@pytest.mark.parametrize("axis", [0, 1, -1, -3])
def test_all_gather_joins_along_any_axis(group, call, axis):
    whole = data(0, (6, 7, 5))
    parts = np.split(whole, [1, 3], axis)

    def work(rank):
        out = np.empty_like(whole)
        call(rank, "all_gather", parts[rank.index], out, axis=axis)
        same(out, whole)

    group.run(work)
    outs = [np.empty_like(whole) for _ in group.ranks]
    group.all_gather(here(group, parts), outs, axis=axis)
    same(outs[-1], whole)


def test_all_to_all_with_send_alone_counts_the_rows_that_come(group, call):
    send = [[1, 0, 3], [2, 2, 0], [0, 0, 4]]
    inputs = [data(i, (4, 5)) for i in range(3)]
    parts = [np.split(x, np.cumsum(counts)[:-1]) for x, counts in zip(inputs, send, strict=True)]

    def work(rank):
        x, own, out = inputs[rank.index], send[rank.index], np.full((8, 5), -1, np.float32)
        counts = call(rank, "all_to_all", x, out, send=own).received
        assert counts == [each[rank.index] for each in send]
        same(out[: sum(counts)], np.concatenate([each[rank.index] for each in parts]))
        assert (out[sum(counts) :] == -1).all()
        with pytest.raises(allfold.MismatchError, match="rank 2 has room for 30 elements"):
            call(rank, "all_to_all", x, out[:6], send=own)
        assert call(rank, "barrier").received is None

    group.run(work)
    outs = [np.empty((8, 5), np.float32) for _ in group.ranks]
    report = group.all_to_all(here(group, inputs), outs, send=here(group, send))
    assert report.received == here(group, np.transpose(send).tolist())


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (5, 7), (300_001,)])
def test_all_reduce_in_place_and_into(group, call, shape):
    def work(rank):
        x, out = np.asarray(data(rank.index, shape)), np.empty(shape, np.float32)
        call(rank, "all_reduce", x, out=out)
        same(x, data(rank.index, shape))
        same(out, total(shape))
        call(rank, "all_reduce", x)
        same(x, total(shape))

    group.run(work)


def test_all_reduce_list(group, call):
    shapes = [(3,), (4, 5), (0,), (1000,)]

    def work(rank):
        xs = [data(rank.index, shape) for shape in shapes]
        call(rank, "all_reduce_list", xs, "sum")
        for x, shape in zip(xs, shapes, strict=True):
            same(x, total(shape))

    group.run(work)


def test_reduce_writes_only_at_the_root(group, call):
    def work(rank):
        x, out, is_root = data(rank.index, 9), np.zeros(9, np.float32), rank.index == 2
        call(rank, "reduce", x, root=2, out=out)
        same(out, total(9) * is_root)
        same(x, data(rank.index, 9))
        x.flags.writeable = is_root
        call(rank, "reduce", x, "sum", 2)
        same(x, total(9) if is_root else data(rank.index, 9))

    group.run(work)


def test_broadcast_only_reads_the_root(group, call):
    def work(rank):
        x = data(rank.index, (4, 3), np.int16)
        x.flags.writeable = rank.index != 1
        call(rank, "broadcast", x, root=1)
        same(x, data(1, (4, 3), np.int16))

    group.run(work)


def test_gathers_join_unequal_rows(group, call):
    parts = [data(i, (i, 4)) for i in range(3)]

    def work(rank):
        out = np.zeros((3, 4), np.float32)
        call(rank, "all_gather", parts[rank.index], out)
        same(out, np.concatenate(parts))
        out = np.zeros((3, 4), np.float32) if rank.index == 1 else None
        call(rank, "gather", parts[rank.index], out, root=1)
        if out is not None:
            same(out, np.concatenate(parts))

    group.run(work)


def test_all_gather_stacks_in_place(group, call):
    def work(rank):
        out = np.zeros((3, 2, 5), np.float32)
        out[rank.index] = data(rank.index, (2, 5))
        call(rank, "all_gather", out[rank.index], out)
        same(out, [data(i, (2, 5)) for i in range(3)])

    group.run(work)


def test_scatters_give_each_rank_its_rows(group, call):
    def work(rank):
        rows = slice(*[0, 1, 1, 6][rank.index : rank.index + 2])
        out = np.zeros((6, 2), np.float32)[rows]
        call(rank, "reduce_scatter", data(rank.index, (6, 2)), out, op="sum")
        same(out, total((6, 2))[rows])
        call(rank, "scatter", data(7, (6, 2)) if rank.index == 2 else None, out, root=2)
        same(out, data(7, (6, 2))[rows])

    group.run(work)


def test_all_to_all_cuts_rows_evenly(group, call):
    def work(rank):
        expected = [np.array_split(data(i, (7, 3)), 3)[rank.index] for i in range(3)]
        out = np.zeros_like(np.concatenate(expected))
        call(rank, "all_to_all", data(rank.index, (7, 3)), out)
        same(out, np.concatenate(expected))

    group.run(work)


def test_all_to_all_takes_counts_of_rows(group, call):
    rows = np.array([[0, 2, 1], [3, 0, 0], [1, 4, 0]])
    inputs = [data(i, (rows[i].sum(), 172)) for i in range(3)]

    def work(rank):
        me = rank.index
        out = np.zeros((rows[:, me].sum(), 172), np.float32)
        call(rank, "all_to_all", inputs[me], out, send=rows[me], receive=rows[:, me])
        same(out, np.concatenate([np.split(inputs[i], rows[i].cumsum())[me] for i in range(3)]))

    group.run(work)


def test_transfers(group, call):
    def work(rank):
        me, out = rank.index, np.zeros((2, 3), np.float32)
        call(rank, "send_receive", data(me, (2, 3)), (me + 1) % 3, out, (me - 1) % 3)
        same(out, data((me - 1) % 3, (2, 3)))
        if me == 0:
            call(rank, "send", data(9, (2, 3)), to=2)
        if me == 2:
            call(rank, "receive", out, source=0)
            same(out, data(9, (2, 3)))
        assert call(rank, "barrier").algorithm is None

    group.run(work)


def test_keyed_calls_match_in_any_order(group):
    def work(rank):
        xs = {f"layer {i}": data(rank.index, 5 + i) for i in np.roll(range(6), rank.index)}
        for pending in [rank.start(key=key).all_reduce(x) for key, x in xs.items()]:
            assert pending.wait().engines
        for x in xs.values():
            same(x, total(len(x)))

    group.run(work)


def test_a_pending_call_is_polled_or_entered(group):
    def work(rank):
        x = data(rank.index, 8)
        pending = rank.start().all_reduce(x)
        while not pending.done():
            pass
        same(x, total(8))
        with rank.start().all_reduce(x) as pending:
            pass
        same(x, total(8) * 3)
        assert pending.done()
        assert pending.wait().engines == pending.wait().engines

    group.run(work)


def test_buffers_and_arrays_meet_in_one_call(group):
    def work(rank):
        x = data(rank.index, 100)
        own = x if rank.index == 1 else rank.upload(x)
        rank.all_reduce(own)
        same(own, total(100))
        out = rank.zeros(302)
        rank.all_gather(data(rank.index, 100), out[1:-1])
        same(out, np.pad(np.concatenate([data(i, 100) for i in range(3)]), 1))

    group.run(work)


def test_sub_groups(group):
    def work(rank):
        pair = rank.split(None if rank.index == 1 else 5)
        if rank.index == 1:
            assert pair is None
            return
        for member in pair, rank.subgroup([2, 0]):
            assert (member.index, member.size) == (rank.index // 2, 2)
            x = data(rank.index, 6)
            member.all_reduce(x)
            same(x, total(6, ranks=[0, 2]))

    group.run(work)


def test_a_wrong_color_is_an_error_on_every_rank(cpu):
    def work(rank):
        with pytest.raises(allfold.InvalidError, match="`color`"):
            rank.split("red" if rank.index == 1 else 0)
        assert rank.split(0).size == 3

    cpu.run(work)
