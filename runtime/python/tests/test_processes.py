"""Jobs, signals, forks and exits."""

import os
import signal
import sys
import time
import uuid
from pathlib import Path

import pytest
from support import command, launched, python, run, started

import allfold

HERE = Path(__file__).parent


def test_the_suite_passes_with_a_process_for_each_rank():
    modules = [HERE / f"test_{name}.py" for name in ("collectives", "arrays", "sharded")]
    program = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *modules]
    program += ["-k", "not pytorch"]
    assert run(launched(3, program)).stdout.count(" passed") == 3


def test_the_example_checks_itself():
    example = [sys.executable, HERE.parents[2] / "examples/python/k_means.py"]
    alone, together = run(example).stdout, run(launched(3, example)).stdout
    assert "centres" in alone
    assert alone == together


def test_the_command_has_its_version_and_statuses():
    assert run(command("--version")).stdout == f"allfold {allfold.__version__}\n"
    assert "Usage: allfold" in run(command("no-such-command"), status=2).stderr
    run(launched(2, python("sys.exit(7)")), status=7)
    run(launched(2, command("bench", "all-reduce", "--devices", "cpu", "-b", "1K", "-e", "1K")))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_launcher_passes_a_signal_on(number):
    source = f"""
        signal.signal({int(number)}, lambda *_: (os.write(1, b"heard\\n"), os._exit(0)))
        os.write(1, b"ready\\n")
        time.sleep(60)
    """
    with started(launched(2, python(source))) as launcher:
        assert [launcher.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        launcher.send_signal(number)
        assert launcher.communicate(timeout=20)[0] == "heard\n" * 2


def test_one_process_stays_out_of_the_job():
    source = "assert allfold.Group(devices='cpu', one_process=True).size == 1"
    run(launched(2, python(source)))


def test_survivors_name_a_killed_rank_and_go_on():
    source = """
        group = allfold.Group(devices="cpu")
        rank, x = group.ranks[0], np.ones(4)
        rank.all_reduce(x)
        if rank.index == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            rank.barrier()
        except allfold.RankLostError as error:
            assert "rank 1" in str(error) or "process 1" in str(error), error
            survivors = group.shrink()
        survivors.group.ranks[0].all_reduce(x)
        os.write(1, f"{survivors.old_ranks} {x[0]}\\n".encode())
    """
    result = run(launched(3, python(source), "--keep-going"), status=128 + signal.SIGKILL)
    assert result.stdout == "[0, 2] 6.0\n" * 2


JOINS = "group = allfold.Group(devices='cpu', job=(sys.argv[1], {}, 2)); rank = group.ranks[0]"
ALONE = "group = allfold.Group(devices='cpu,cpu'); rank = group.ranks[0]"
WAITS = {
    "a call": (ALONE, "rank.all_reduce(np.ones(4))"),
    "a pending call": (ALONE, "rank.start().barrier().wait()"),
    "a split": (ALONE, "rank.split(0)"),
    "a run": (ALONE, "group.run(lambda it: time.sleep(60) if it.index else it.barrier())"),
    "the first process's build": (
        "",
        "allfold.Group(devices='cpu', job=('absent' + sys.argv[1], 0, 2))",
    ),
    "another's build": ("", "allfold.Group(devices='cpu', job=('absent' + sys.argv[1], 1, 2))"),
    "a peer": (JOINS.format(0), "rank.all_reduce(np.ones(1 << 20))"),
    "a shrink": (JOINS.format(0), "group.shrink()"),
    "a close": (JOINS.format(0), "rank.start().barrier(); group.close()"),
}


def idle_peer(job):
    """The second process of a job, which makes no call until its input ends."""
    return started(python(JOINS.format(1) + "; sys.stdin.read(); rank.barrier()", job))


@pytest.mark.parametrize(("setup", "wait"), WAITS.values(), ids=WAITS)
def test_ctrl_c_ends_a_wait_within_a_second(setup, wait):
    job = uuid.uuid4()
    source = f"""{setup}
try:
    print("ready", flush=True)
    {wait}
except KeyboardInterrupt:
    print("interrupted", flush=True)
    sys.stdin.read()
"""
    with idle_peer(job), started(python(source, job)) as process:
        assert process.stdout.readline() == "ready\n", process.stderr.read()
        time.sleep(0.3)
        start = time.monotonic()
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "interrupted\n"
        assert time.monotonic() - start < 1


def test_the_interpreter_exits_cleanly_beside_the_threads_of_an_interrupted_run():
    source = """
        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        def work(rank):
            if rank.index == 0:
                os.kill(os.getpid(), signal.SIGINT)
            while True:
                time.sleep(0.001)

        sys.modules["slow"] = Slow()
        try:
            allfold.Group(devices="cpu,cpu").run(work)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run(python(source)).stdout == "interrupted\n"


def test_ctrl_c_aborts_the_group_for_its_peers():
    job = uuid.uuid4()
    source = JOINS.format(0) + "; print(flush=True); rank.barrier()"
    with idle_peer(job) as peer, started(python(source, job)) as process:
        process.stdout.readline()
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=20) == -signal.SIGINT
        assert "allfold.AbortedError: a wait was interrupted" in peer.communicate(timeout=20)[1]


def test_a_handler_that_returns_leaves_the_wait_alone():
    source = f"""
        {ALONE}
        signal.signal(signal.SIGALRM, lambda *_: group.ranks[1].barrier())
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        rank.barrier()
        group.barrier()
    """
    run(python(source))


@pytest.mark.parametrize("devices", ["cpu", "0"])
@pytest.mark.parametrize("processes", [1, 2])
def test_a_forked_child_gets_errors_and_does_no_harm(devices, processes, tmp_path):
    source = """
        group = allfold.Group(devices=sys.argv[1], trace=sys.argv[2], timeout=30)
        rank, x = group.ranks[0], np.ones(1 << 16, np.float32)
        buffer, xs, pending = rank.upload(x), group.shard(x), rank.start().all_reduce(x)
        if (child := os.fork()) == 0:
            for use in rank.barrier, group.shrink, pending.wait, buffer.to_numpy, xs.sum:
                try:
                    use()
                    os._exit(1)
                except allfold.InvalidError as error:
                    assert "forked" in str(error)
            with allfold.Group(devices="cpu,cpu", one_process=True) as own:
                assert own.shard(np.ones(1 << 20)).sum() == 1 << 20
            group.close()
            del group, rank, buffer, xs, pending, use
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        pending.wait()
        rank.all_reduce(buffer)
        assert (x == group.size).all() and (buffer.to_numpy() == group.size).all()
    """
    run(launched(processes, python(source, devices, tmp_path)))
    for trace in tmp_path.iterdir():
        assert "all_reduce" in run(command("trace", "summary", trace)).stdout


def test_a_child_keeps_away_from_the_drivers_that_its_parent_uses():
    source = """
        group = allfold.Group.for_tests(1)
        if os.fork() == 0:
            allfold.Group.for_tests(1)
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert 'start it with "spawn"' in run(python(source), status=1).stderr


EXITS = {
    "held": "pending = rank.start().all_reduce(np.ones(1 << 20))",
    "dropped": "rank.start().all_reduce(np.ones(1 << 20)[::2]); del rank, group",
    "in a daemon": "import threading; threading.Thread(target=contain, daemon=True).start()",
}


@pytest.mark.parametrize("setup", [ALONE, ALONE.replace("cpu,cpu", "0,0"), JOINS.format(0)])
@pytest.mark.parametrize("call", EXITS.values(), ids=EXITS)
def test_the_interpreter_exits_with_a_call_pending(setup, call):
    job = uuid.uuid4()
    source = f"""
        {setup}
        def contain():
            try:
                rank.all_reduce(np.ones(4))
            except allfold.Error:
                pass
        {call}
        time.sleep(0.1)
    """
    start = time.monotonic()
    with idle_peer(job):
        result = run(python(source, job))
    assert time.monotonic() - start < 20
    assert [it for it in result.stderr.splitlines() if "nothing has waited" not in it] == []


def test_a_call_that_is_pending_at_exit_still_serves_its_peer():
    source = """
        rank, x = allfold.Group(devices="cpu").ranks[0], np.ones(1 << 20)
        if rank.index == 0:
            rank.start().all_reduce(x)
        else:
            time.sleep(0.3)
            rank.all_reduce(x)
            assert (x == 2).all()
    """
    run(launched(2, python(source)), env=os.environ | {"PYTHONDEVMODE": "1"})
