"""The kinds and layouts of arrays, and the mistakes that can be made with them."""

import array
import ctypes

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import DLPack, OldDLPack, data, same, total

import allfold

VIEWS = {
    "every other": lambda x: x.ravel()[::2],
    "reversed": lambda x: x[::-1, :, ::-2],
    "column": lambda x: x[:, 1, 2],
    "block": lambda x: x[1:3, 1:4],
    "transposed": lambda x: x.T,
    "mixed": lambda x: x.transpose(1, 0, 2)[::2, None, 1:, 1:5],
}


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.bfloat16, np.float32, np.int64])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_strided_array_is_reduced_and_its_neighbours_stay(group, view, dtype):
    def work(rank):
        x, expected = data(rank.index, (4, 5, 6), dtype), data(rank.index, (4, 5, 6), dtype)
        view(expected)[...] = view(total((4, 5, 6), dtype))
        rank.all_reduce(view(x))
        same(x, expected)

    group.run(work)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_strided_output_is_filled_when_its_call_is_done(group, view):
    def work(rank):
        out, expected = np.full((2, 4, 5, 6), -1, np.float32)
        view(expected)[...] = view(total((4, 5, 6)))
        x = view(data(rank.index, (4, 5, 6))).copy()
        pending = rank.start().all_reduce(DLPack(x), out=DLPack(view(out)))
        while not pending.done():
            pass
        same(out, expected)

    group.run(work)


def test_ranks_may_order_their_memory_differently(group):
    def work(rank):
        x = np.asarray(data(rank.index, (3, 4)), order="CFC"[rank.index])
        rank.all_reduce(x)
        same(x, total((3, 4)))

    group.run(work)


def test_an_unaligned_output_and_a_broadcast_input(group):
    def work(rank):
        out = np.zeros(1 + 8 * 6, np.uint8)[1:].view(np.float64).reshape(2, 3)
        assert not out.flags.aligned
        rank.all_reduce(np.broadcast_to(data(rank.index, 3, np.float64), (2, 3)), out=out)
        same(out, [total(3, np.float64)] * 2)

    group.run(work)


@pytest.mark.parametrize(
    "kind",
    [DLPack, OldDLPack, memoryview, lambda x: (ctypes.c_int32 * 5).from_buffer(x)],
    ids=["DLPack", "old DLPack", "memoryview", "ctypes"],
)
def test_other_protocols_write_in_place(group, kind):
    def work(rank):
        x = data(rank.index, 5, np.int32)
        rank.all_reduce(kind(x))
        same(x, total(5, np.int32))

    group.run(work)


def test_the_standard_library_has_arrays_too(group):
    def work(rank):
        text, x = bytearray(6), array.array("d", [rank.index, 1])
        rank.all_gather(b"%d," % rank.index, text)
        rank.all_reduce(x)
        assert (text, x.tolist()) == (b"0,1,2,", [3, 3])

    group.run(work)


def test_pytorchs_tensors_come_through_dlpack(cpu):
    torch = pytest.importorskip("torch")

    def work(rank):
        x = torch.from_numpy(data(rank.index, (3, 4))).to(torch.bfloat16)
        rank.all_reduce(x.T)
        same(x.float(), total((3, 4)))
        for wrong, text in (
            (torch.ones(1, requires_grad=True), "detach"),
            (x[0].expand(2, 4), "overlap"),
        ):
            with pytest.raises(allfold.InvalidError, match=text):
                rank.all_reduce(wrong)

    cpu.run(work)


def read_only(x):
    x.flags.writeable = False
    return x


class Elsewhere(DLPack):
    def __dlpack_device__(self):
        return (10, 0)


class Failing(DLPack):
    def __dlpack__(self, **options):
        raise BufferError("it needs a gradient")


def spoiled(change):
    return lambda rank, x: rank.all_reduce(change(x))


INVALID, MISMATCH = allfold.InvalidError, allfold.MismatchError
MISTAKES = {
    "read-only": (spoiled(read_only), INVALID, "rank 1: `x`: the array is read-only"),
    "read-only DLPack": (spoiled(lambda x: DLPack(read_only(x))), INVALID, "read-?only"),
    "overlapping": (spoiled(lambda x: as_strided(x, strides=(4, 4))), INVALID, "overlap"),
    "list": (spoiled(lambda x: x.tolist()), INVALID, "a list is not an array"),
    "None": (spoiled(lambda x: None), INVALID, "not an array"),
    "bool": (spoiled(lambda x: x > 0), INVALID, "the type is bool"),
    "complex": (spoiled(lambda x: DLPack(x * 1j)), INVALID, "the type is complex64"),
    "objects": (spoiled(lambda x: x.astype(object)), INVALID, "the type is object"),
    "float8": (spoiled(lambda x: x.astype(ml_dtypes.float8_e5m2fnuz)), INVALID, "float8_e5m2fnuz"),
    "byte order": (spoiled(lambda x: x.astype(x.dtype.newbyteorder())), INVALID, "byte order"),
    "device": (spoiled(Elsewhere), INVALID, "neither the host nor CUDA"),
    "exporter": (spoiled(Failing), INVALID, "it needs a gradient"),
    "type": (spoiled(lambda x: x.view(np.int32)), MISMATCH, "f32 of .* rank 1 passed i32"),
    "shape": (spoiled(lambda x: x.reshape(3, 2)), MISMATCH, r"\[2, 3\], rank 1 .*\[3, 2\]"),
    "op": (lambda rank, x: rank.all_reduce(x, "mean"), INVALID, "is no operation"),
    "op's type": (lambda rank, x: rank.all_reduce(x, sum), INVALID, "`op`"),
    "bitwise": (lambda rank, x: rank.all_reduce(x, "xor"), INVALID, "for integers"),
    "out's type": (lambda rank, x: rank.all_reduce(x, out=np.zeros((2, 3))), INVALID, "float64"),
    "out's shape": (lambda rank, x: rank.all_reduce(x, out=x.T.copy()), INVALID, r"\[3, 2\]"),
    "root": (lambda rank, x: rank.broadcast(x, -1), INVALID, "`root`"),
    "rows": (lambda rank, x: rank.all_gather(x, np.zeros((9, 2), x.dtype)), INVALID, "rows"),
    "counts": (lambda rank, x: rank.all_to_all(x, x.copy(), receive=[1]), INVALID, "`send`"),
    "weight": (lambda rank, x: rank.all_reduce(x, weight="1"), INVALID, "`weight`"),
    "one weight": (lambda rank, x: rank.all_reduce(x, weight=1), MISMATCH, "no weight"),
    "wire": (lambda rank, x: rank.all_reduce(x, wire="f8"), INVALID, "`wire`"),
    "one wire": (lambda rank, x: rank.all_reduce(x, wire="f16"), MISMATCH, "no wire"),
    "axis": (lambda rank, x: rank.all_gather(x, x.copy(), axis=2), INVALID, "no axis 2"),
    "columns": (lambda rank, x: rank.all_gather(x, x.T.copy(), axis=1), INVALID, "only in axis"),
    "started": (lambda rank, x: rank.start().all_reduce(read_only(x)), INVALID, "read-only"),
    "collective": (lambda rank, x: rank.barrier(), MISMATCH, "rank 1 called barrier"),
}


@pytest.mark.parametrize(("mistake", "kind", "text"), MISTAKES.values(), ids=MISTAKES)
def test_one_ranks_mistake_is_an_error_on_all_and_the_group_goes_on(group, mistake, kind, text):
    def work(rank):
        x = data(rank.index, (2, 3))
        # Rank 2's is strided, so its call has a copy that must not be written back.
        x = np.asfortranarray(x) if rank.index == 2 else x
        call = mistake if rank.index == 1 else lambda rank, x: rank.all_reduce(x)
        with pytest.raises(kind, match=text):
            call(rank, x)
        same(x, data(rank.index, (2, 3)))
        x = x.copy()
        rank.all_reduce(x)
        same(x, total((2, 3)))

    group.run(work)


def test_a_failed_call_leaves_its_output_alone(group):
    def work(rank):
        out = np.full(12, 7, np.float32)
        with pytest.raises(MISMATCH):
            rank.all_reduce(data(0, 6), "max" if rank.index else "min", out=out[::2])
        same(out, np.full(12, 7, np.float32))

    group.run(work)


def test_an_error_waits_for_its_own_pending(group):
    def work(rank):
        failed = rank.start().all_reduce(data(0, 200)[::2], "max" if rank.index else "min")
        for _ in range(5):
            x = data(rank.index, 200)
            rank.all_reduce(x[::2])
            same(x[::2], total(200)[::2])
        with pytest.raises(MISMATCH):
            failed.wait()

    group.run(work)


def test_both_ends_of_a_transfer_hear_of_a_mistake(group):
    def work(rank):
        x = np.zeros((2, 3))
        if rank.index == 0:
            with pytest.raises(INVALID, match="read-only"):
                rank.send(x, 1)
            with pytest.raises(MISMATCH, match="shape"):
                rank.send(x, 1)
        if rank.index == 1:
            with pytest.raises(INVALID, match="read-only"):
                rank.receive(read_only(x.copy()), 0)
            with pytest.raises(MISMATCH, match="shape"):
                rank.receive(x.T, 0)
        with pytest.raises(INVALID, match="`to`"):
            rank.send(x, "next")
        rank.barrier()

    group.run(work)
