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


def test_lists_and_strided_arrays_of_three_axes_are_sharded_flat(group):
    x = data(0, (4, 2, 6)).T[::2]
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


def whole(group, results, expected):
    """Results as an array, and the part of `expected` that this process has of them."""
    if not isinstance(results, allfold.Sharded):
        return np.asarray(results), expected
    return results.to_numpy().ravel(), own(group, results, expected.ravel())


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_reductions_along_an_axis_are_numpys(group, axis):
    x = np.random.default_rng(1).normal(size=(301, 7)).astype(np.float32)
    xs, exact = group.shard(x), x.astype(np.float64)
    assert (xs.shape, len(xs), xs.offsets) == ((301, 7), 301, [0, 707, 1407, 2107])
    for name in ["sum", "min", "max", "mean", "argmin", "argmax", "var", "std", "cumsum"]:
        expected = getattr(exact, name)(axis)
        np.testing.assert_allclose(*whole(group, getattr(xs, name)(axis), expected), atol=2e-5)
    for results, expected in [
        (xs.norm(axis), np.sqrt((exact**2).sum(axis))),
        (xs.logsumexp(axis), np.log(np.exp(exact).sum(axis))),
        (xs.summary(axis, ddof=1).std, exact.std(axis, ddof=1)),
        (xs.top_k(2, axis).indices, np.argsort(-x, axis).take([0, 1], axis)),
        (xs.top_k(2, axis, largest=False).values, np.sort(x, axis).take([0, 1], axis)),
    ]:
        np.testing.assert_allclose(*whole(group, results, expected), rtol=1e-6, atol=1e-6)


def test_statistics_are_as_accurate_as_numpys(cpu):
    random = np.random.default_rng(2)
    x = (1e6 + random.normal(size=(100_003, 3))).astype(np.float32)
    logits = random.normal(0, 5, 100_003).astype(np.float32)
    xs, wide = cpu.shard(x), x.astype(np.float64)
    for ours, numpys, exact in [
        (xs.var(), x.var(), wide.var()),
        (xs.std(0), x.std(0), wide.std(0)),
        (xs.sum(0), x.sum(0), wide.sum(0)),
        (xs.cumsum(0).max(0), x.cumsum(0).max(0), wide.sum(0)),
        (
            cpu.shard(logits).logsumexp(),
            np.logaddexp.reduce(logits),
            np.log(np.exp(logits.astype(np.float64)).sum()),
        ),
    ]:
        error = np.abs(ours - exact).max()
        assert error <= max(np.abs(numpys - exact).max(), np.spacing(np.max(ours)))


def test_values_widen_and_results_go_to_out(group):
    x = np.full((50, 4), 200, np.uint8)
    xs = group.shard(x)
    same(xs.sum(dtype=np.uint64), np.uint64(40_000))
    same(xs.var(), np.float64(0))
    out = xs.zeros_like(np.int32)
    assert xs.cumsum(1, np.int32, out, exclusive=True) is out
    same(out.max(0), np.int32([0, 200, 400, 600]))
    assert out.to_numpy().shape[1] == 4
    assert out.with_rows(2).shape == (100, 2)


@pytest.mark.parametrize("bins", [{}, {"bins": 7, "range": (-1, 2.5)}, {"bins": [-1, 0, 0.1, 9]}])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_a_histogram_is_numpys(group, bins, dtype):
    x = np.append(np.random.default_rng(3).normal(size=10_000), 0.1).astype(dtype)
    x[0] = 2**53 + 1 if dtype is np.int64 else 0
    for found, expected in zip(
        group.shard(x).histogram(**bins), np.histogram(x, **bins), strict=True
    ):
        same(found, expected)


def test_a_map_feeds_a_reduction(gpu):
    x = np.arange(60, dtype=np.float32).reshape(20, 3)
    xs = gpu.shard(x)
    distance = gpu.kernel("fn each(x: f32, to: f32) -> f32 { return (x - to) * (x - to); }")
    same(distance.map(xs, 2.0).sum(0), ((x - 2) ** 2).sum(0))
    above = gpu.kernel("fn each(x: f32) -> u32 { return u32(x > 9.5); }")
    same(above.map(xs, dtype=np.uint32).sum(), np.uint32(50))


def test_an_axis_or_a_k_that_does_not_fit_is_an_exception(cpu):
    xs = cpu.shard(data(0, (4, 3)))
    for mistake, text in [
        (lambda: xs.sum(2), "axis 2 is out of bounds for an array of two axes"),
        (lambda: cpu.shard([1, 2]).sum(1), "axis 1 is out of bounds for an array of one axis"),
        (lambda: xs.top_k(4, 1), "k is 4, but it must be from 1 to the 3 elements of a row"),
        (lambda: xs.top_k(-1), "k is -1"),
        (lambda: xs.sum(dtype=np.int32), "i32 does not hold every f32"),
        (lambda: xs.with_rows(4), "not whole rows of 4"),
    ]:
        with pytest.raises(allfold.InvalidError, match=text):
            mistake()
