"""Sharded arrays, their reductions and their kernels."""

import numpy as np
import pytest
from support import FLOATS, INTEGERS, data, same

import allfold


def own(group, xs, whole):
    """This process's part of an array."""
    return whole[xs.offsets[group.ranks[0].index] : xs.offsets[group.ranks[-1].index + 1]]


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_reductions_give_scalars_of_the_arrays_type(group, dtype):
    x = np.array([2, 1, 3, 1, 1, 3, 1, 1, 3], dtype)
    xs = group.shard(x)
    assert (len(xs), xs.dtype, xs.offsets) == (9, dtype, [0, 3, 6, 9])
    same(xs.to_numpy(), own(group, xs, x))
    results = [xs.sum(), xs.prod(), xs.min(), xs.max(), xs.mean(), xs.dot(xs)]
    assert {type(result) for result in results} == {dtype}
    same(results, np.array([16, 54, 1, 3, 16 / 9, 36]).astype(dtype))
    assert (xs.argmin(), xs.argmax()) == (1, 2)
    if dtype in FLOATS:
        same(xs.norm(), dtype(6))


def test_a_sum_has_the_same_bits_however_it_is_sharded(cpu, gpu):
    x = np.random.default_rng(0).normal(size=100_003).astype(np.float32)
    weighted = gpu.shard(x, weights=[1, 0, 3])
    assert weighted.offsets == [0, 25_001, 25_001, 100_003]
    same(weighted.sum(), cpu.shard(x).sum())
    assert weighted.sum() == pytest.approx(x.sum(dtype=np.float64), rel=1e-5)


def test_lists_and_strided_arrays_are_sharded_flat(group):
    x = data(0, (4, 6)).T[::2]
    xs, listed = group.shard(x), group.shard([1, 2, 3])
    same(xs, own(group, xs, x.ravel()))
    same(listed, own(group, listed, np.array([1, 2, 3])))


def test_buffers_join_and_shards_take_collectives(group):
    xs = group.join([rank.upload(data(rank.index, 4)) for rank in group.ranks])
    group.all_reduce(xs, "max")
    same(xs.sum(), (3 * np.max([data(i, 4) for i in range(3)], axis=0)).sum())
    with pytest.raises(allfold.InvalidError, match=r"buffers|`shards`"):
        group.join([rank.zeros(1) if rank.index else np.zeros(1) for rank in group.ranks])


def test_a_kernel_takes_arrays_values_vectors_and_tables(gpu):
    kernel = gpu.kernel("""
        @group(0) @binding(0) var<storage> table: array<f32>;
        fn each(y: ptr<function, f32>, i: u32, scale: f32, shift: i32, mask: u32, v: vec2f) {
            *y = table[i & mask] * scale + f32(shift) + v.y * f32(global_index().x);
        }
    """)
    indices, table = data(0, 1000, np.uint8), np.float32([1, 10, 100, 1000])
    xs = gpu.shard(indices)
    ys = xs.zeros_like(np.float32)
    tables = [rank.upload(table) for rank in gpu.ranks]
    kernel(ys, xs, 0.5, -3, np.uint32(3), np.float32([0, 2]), tables)
    same(ys, own(gpu, ys, table[indices & 3] / 2 - 3 + 2 * np.arange(1000, dtype=np.float32)))


def test_a_reduction_stays_on_the_devices_for_a_kernel(gpu):
    x = np.float32([1, 2, 6])
    xs = gpu.shard(x)
    gpu.kernel("fn each(x: f32, mean: f32) -> f32 { return x - mean; }")(xs, xs.on_devices.mean())
    same(xs, own(gpu, xs, x - 3))
    same(xs.on_devices.argmax()[0], np.uint64([2]))


def test_mistakes_are_exceptions(cpu, gpu):
    source, xs = "fn each(x: f32, y: f32) -> f32 { return x + y; }", gpu.shard(data(0, 9))
    for mistake, text in [
        (lambda: cpu.kernel(source), "can't run WGSL"),
        (lambda: gpu.kernel("fn each( {"), "kernel"),
        (lambda: gpu.kernel(source)(xs, 1), "i32"),
        (lambda: gpu.kernel(source)(xs, "one"), "argument 1"),
        (lambda: gpu.kernel(source)(xs, data(0, 9)), "too many for a vector"),
        (lambda: xs.dot(xs.zeros_like("int32")), "float32, and the other is int32"),
        (lambda: gpu.shard(["a"]), "the type is"),
    ]:
        with pytest.raises(allfold.InvalidError, match=text):
            mistake()
    same(xs, own(gpu, xs, data(0, 9)))
