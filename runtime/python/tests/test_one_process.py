"""Options, one thread for all ranks, buffers, and how long things live."""

import datetime
import doctest
import json
import pickle
import threading
import time
import weakref

import ml_dtypes
import numpy as np
import pytest
from support import DLPack, command, data, python, run, same, total

import allfold


def each(shape):
    return [data(i, shape) for i in range(3)]


def zeros(shape):
    return [np.zeros(shape, np.float32) for _ in range(3)]


def test_the_packages_docstring_runs():
    assert doctest.testmod(allfold) == (0, 4)


def test_all_that_is_public_has_a_docstring():
    items = [getattr(allfold, name) for name in allfold.__all__ if name != "__version__"]
    members = [
        it for item in items for name, it in getattr(item, "__dict__", {}).items() if name[0] != "_"
    ]
    assert len(members) > 70
    assert [it for it in items + members if not it.__doc__] == []


def test_options_reach_the_group():
    options = {"link": "staged", "engine": "device", "algorithm": "ring", "memory": "discrete"}
    timeout = datetime.timedelta(seconds=30)
    with allfold.Group(devices=[0, "0"], chunk_bytes=256, timeout=timeout, **options) as group:
        assert [rank.info for rank in group.ranks] == [allfold.devices()[0]] * 2
        assert (group.link(0, 1).link, group.link(0, 0)) == ("staged", None)
        xs = each(1000)[:2]
        report = group.all_reduce(xs)
        same(xs[1], total(1000, ranks=[0, 1]))
    assert (report.links, report.engines, report.algorithm) == (["staged"], ["device"], "ring")


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"devices": "no such card"}, allfold.ConfigError),
        ({"engine": "steam"}, allfold.ConfigError),
        ({"timeout": -1}, allfold.ConfigError),
        ({"ranks": "two"}, TypeError),
        ({"rank": 2}, TypeError),
    ],
)
def test_a_wrong_option_is_an_exception(options, kind):
    with pytest.raises(kind):
        allfold.Group(**options)


def test_warnings_go_to_logging(monkeypatch):
    for name in "VK_DRIVER_FILES", "__EGL_VENDOR_LIBRARY_FILENAMES":
        monkeypatch.setenv(name, "/nonexistent")
    result = run(python("import logging; logging.basicConfig(); allfold.Group()"))
    assert "WARNING:allfold:no GPU was found" in result.stderr


def test_one_thread_calls_for_all_ranks(group):
    xs, outs = each(6), zeros(6)
    group.all_reduce(xs, out=outs)
    same(outs, [total(6)] * 3)
    group.start(key="k").reduce(xs, "sum", root=1).wait()
    same(xs, [data(0, 6), total(6), data(2, 6)])
    group.reduce(each(6), "max", root=2, out=outs[0])
    same(outs[0], np.max(each(6), axis=0))
    group.broadcast(xs, root=2)
    same(xs, [data(2, 6)] * 3)
    group.all_gather(each(2), outs)
    same(outs, [np.concatenate(each(2))] * 3)
    group.gather(each(2)[::-1], outs[0], root=2)
    same(outs[0], np.concatenate(each(2)[::-1]))
    group.all_to_all(each(6), outs)
    same(outs, np.reshape(each(6), (3, 3, 2)).swapaxes(0, 1).reshape(3, 6))
    group.send_receive(each(6), [1, 2, 0], outs, [2, 0, 1])
    same(outs, np.roll(each(6), 1, axis=0))
    parts = zeros(2)
    group.reduce_scatter(each(6), parts)
    same(np.concatenate(parts), total(6))
    group.scatter(data(5, 6), parts, root=1)
    same(np.concatenate(parts), data(5, 6))
    lists = [[data(i, 2), data(i, 7)] for i in range(3)]
    group.all_reduce_list(lists)
    same(lists[2][1], total(7))
    group.barrier()
    group.synchronize()


@pytest.mark.parametrize(
    ("xs", "text"),
    [
        (np.zeros(3), "an entry for each of its 3 ranks"),
        (zeros(4)[:2], "an entry for each of its 3 ranks"),
        ([*zeros(4)[:2], np.zeros(4)], "float64"),
        ([*zeros(4)[:2], np.zeros((2, 2), np.float32)], r"shape \[4\] and of shape \[2, 2\]"),
    ],
)
def test_one_threads_mistakes(group, xs, text):
    with pytest.raises(allfold.InvalidError, match=text):
        group.all_reduce(xs)
    with pytest.raises(allfold.InvalidError, match="`to`"):
        group.send_receive(zeros(1), 0, zeros(1), [2, 0, 1])
    group.barrier()


def test_one_thread_makes_sub_groups(group):
    alone, pair = group.split([7, 3, 7])
    assert (alone.size, pair.size) == (1, 2)
    for members in pair, group.subgroup([0, 2]):
        with members:
            xs = each(4)[:2]
            members.all_reduce(xs)
            same(xs[0], total(4, ranks=[0, 1]))
    group.barrier()


def test_buffers(group):
    rank = group.ranks[1]
    x = rank.zeros(6, "bfloat16")
    x[1:4].write(np.array([1, 9, 2, 9, 3], ml_dtypes.bfloat16)[::2])
    assert (len(x), len(x[4:2]), x.dtype) == (6, 0, ml_dtypes.bfloat16)
    same(np.asarray(x, np.float32), np.float32([0, 1, 2, 3, 0, 0]))
    same(x[1:2].view(np.uint16), np.uint16([0x3F80]))
    out = np.full(6, -1)
    rank.upload([7, 8, 9]).read(out[::-2])
    same(out, [-1, 9, -1, 8, -1, 7])
    for mistake in (
        lambda: x[::2],
        lambda: x.write(np.zeros(6, np.float16)),
        lambda: x[1:3].view(np.float32),
        lambda: x.view(np.uint8).read(bytes(12)),
        lambda: x.device_ptr,
        lambda: rank.zeros(1, bool),
    ):
        with pytest.raises(allfold.InvalidError):
            mistake()
    with pytest.raises(MemoryError):
        rank.zeros(1 << 60)


def test_only_a_cpu_rank_wraps_a_host_array(cpu, gpu):
    x = np.zeros(4)
    cpu.ranks[0].wrap(x)[1:2].write([5.0])
    same(x, [0.0, 5, 0, 0])
    for rank, array in (gpu.ranks[0], x), (cpu.ranks[0], x[::2]):
        with pytest.raises(allfold.InvalidError, match="use `upload`"):
            rank.wrap(array)


def test_a_copy_that_cannot_be_made_fails_on_every_rank(cpu):
    huge = np.broadcast_to(np.float32(1), 1 << 50)
    others = [rank.start().broadcast(data(0, 4)) for rank in cpu.ranks[1:]]
    with pytest.raises(allfold.OutOfMemoryError):
        cpu.ranks[0].broadcast(huge)
    for pending in others:
        with pytest.raises(allfold.InvalidError, match="could not allocate"):
            pending.wait()


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("devices", ["cpu", "0"])
def test_an_array_belongs_to_its_pending_call(devices, step):
    group = allfold.Group(devices=devices, ranks=3, timeout=30)
    first, *others = group.ranks
    x, unused = data(0, 12), slice(12, None) if step == 1 else slice(1, None, 2)
    pending = first.start(key="early").all_reduce(x[::step])
    with pytest.raises(allfold.InvalidError, match="pending call"):
        first.start(key="clash").broadcast(x[::step])
    group.subgroup([0]).all_reduce([x[unused]])
    for rank in others:
        rank.start(key="early").all_reduce(data(rank.index, 12)[::step])
    pending.wait()
    group.subgroup([0]).all_reduce([x[::step]])
    same(x[::step], total(12)[::step])


VIEWS = [np.s_[:], np.s_[2:4], np.s_[3:], np.s_[::2], np.s_[1::2], np.s_[::-3], np.s_[:, :2]]
VIEWS += [np.s_[:, 2:], np.s_[1:5:3, ::3], np.s_[::4, 1::2], np.s_[5, 3:], np.s_[:0]]


@pytest.mark.parametrize("devices", ["cpu", "0"])
def test_two_views_clash_exactly_if_they_share_an_element(devices):
    with allfold.Group(devices=devices, ranks=2, timeout=30) as group:
        (first, second), x = group.ranks, data(0, (6, 5))
        (alone,) = group.subgroup([0]).ranks
        for early in VIEWS:
            pending = first.start().all_reduce(x[early], "max")
            for late in VIEWS:
                if np.shares_memory(x[early], x[late]):
                    with pytest.raises(allfold.InvalidError, match="pending"):
                        alone.all_reduce(x[late])
                else:
                    alone.all_reduce(x[late])
            second.all_reduce(np.zeros_like(x[early]), "max")
            pending.wait()
        same(x, data(0, (6, 5)))


def test_a_negated_view_of_pytorchs_is_refused(cpu):
    torch = pytest.importorskip("torch")
    with pytest.raises(allfold.InvalidError, match="resolve_neg"):
        cpu.all_reduce([torch.tensor([1j]).conj().imag for _ in cpu.ranks])


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("kind", [np.asarray, DLPack])
@pytest.mark.parametrize("step", [1, -1])
def test_a_dropped_call_keeps_its_output_and_then_lets_go(group, kind, step):
    first, *others = group.ranks
    out = np.zeros(100_000, np.float32)
    seen = weakref.ref(out)
    first.start().all_reduce(data(0, 100_000), out=kind(out[::step]))
    del out
    # Any use of the module releases the arrays that calls have let go.
    assert first.index == 0
    assert seen() is not None
    out = seen()
    for pending in [rank.start().all_reduce(data(rank.index, 100_000)) for rank in others]:
        pending.wait()
    # It is filled while this thread keeps away from allfold.
    eventually(lambda: np.array_equal(seen()[::step], total(100_000)))
    del out
    eventually(lambda: first.index == 0 and seen() is None)


def test_calls_go_on_while_a_thread_keeps_the_gil():
    source = """
        import ctypes
        group = allfold.Group.for_tests(2)
        xs = [np.ones(2000, np.float32), np.ones(2000, np.float32)]
        group.all_reduce([np.ones(1000, np.float32) for _ in xs])
        sys.setswitchinterval(100)
        pending = group.start().all_reduce([x[::2] for x in xs])
        for _ in range(100):
            # Unlike `CDLL`, this does not release the GIL.
            ctypes.PyDLL(None).usleep(50_000)
            if xs[1][-2] == 2:
                sys.exit()
        sys.exit("the call made no progress")
    """
    run(python(source))


def test_a_wait_lets_other_threads_run(cpu):
    threads = [threading.Timer(0.05, rank.barrier) for rank in cpu.ranks[1:]]
    for thread in threads:
        thread.start()
    assert cpu.ranks[0].barrier().links == []
    for thread in threads:
        thread.join()


def test_a_dropped_calls_error_comes_from_synchronize():
    with allfold.Group(devices="cpu,cpu") as group:
        group.ranks[0].start().all_reduce(np.zeros(1))
        with pytest.raises(allfold.MismatchError):
            group.ranks[1].all_reduce(np.zeros(2))
        with pytest.raises(allfold.MismatchError, match="nothing has waited"):
            group.ranks[0].synchronize()


def test_run_raises_the_first_exception_itself():
    error, lost = KeyError("no such layer"), []

    def work(rank):
        if rank.index == 1:
            raise error
        with pytest.raises(allfold.RankLostError, match="no such layer"):
            rank.barrier()
        lost.append(rank.index)

    with allfold.Group(devices="cpu", ranks=3) as group, pytest.raises(KeyError) as raised:
        group.run(work)
    assert raised.value is error
    assert sorted(lost) == [0, 2]


def test_a_timeout_ends_the_group_and_shrink_mends_it():
    with allfold.Group(devices="cpu,cpu", timeout=0.2) as group:
        xs = group.shard([1, 2])
        group.all_reduce(xs)
        with pytest.raises(TimeoutError, match="rank 1") as raised:
            group.ranks[0].barrier()
        copy = pickle.loads(pickle.dumps(raised.value))
        assert (type(copy), copy.args) == (allfold.TimeoutError, raised.value.args)
        survivors = group.shrink()
    assert (survivors.old_ranks, survivors.completed) == ([0, 1], 1)
    survivors.group.all_reduce(xs)
    same(xs, [6, 6])


def test_closing_ends_pending_calls_and_leaves_the_buffers():
    with allfold.Group(devices="cpu,cpu") as group:
        x = group.ranks[0].upload([4])
        pending = group.ranks[0].start().barrier()
    for call in pending.wait, group.barrier:
        with pytest.raises(allfold.AbortedError, match="closed"):
            call()
    same(x, [4])


def test_a_trace_has_the_calls_and_scopes_when_its_block_ends(tmp_path):
    path = tmp_path / "run.json"
    with allfold.Group(devices="cpu,cpu", trace=path) as group:
        with group.ranks[0].scope("backward pass"):
            time.sleep(0.01)
        group.all_reduce(each(8)[:2])
    spans = {it["name"]: it for it in json.loads(path.read_text()) if it["ph"] == "X"}
    assert spans["backward pass"]["dur"] >= 10_000
    assert any("all_reduce" in name for name in spans)
    assert "all_reduce" in run(command("trace", "summary", path)).stdout
