"""Whole programs under their launchers. None of them imports allfold."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch_jobs import LOOPBACK, Me, job

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[3] / "examples/python/ddp.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]


def start(*command: object, **variables: str) -> "subprocess.Popen[str]":
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"} | variables
    return subprocess.Popen(list(map(str, command)), env=environment, stdout=-1, text=True)


def output(process: "subprocess.Popen[str]") -> str:
    try:
        text, _ = process.communicate(timeout=300)
    finally:
        process.terminate()
    assert process.returncode == 0, text
    return text


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def program(folder: Path, text: str) -> Path:
    (path := folder / "program.py").write_text(textwrap.dedent(text))
    return path


def test_the_example_has_the_same_weights_on_one_machine_and_on_two() -> None:
    def weights(text: str) -> set[str]:
        return set(re.findall(r"weights (\w+)", text))

    def torchrun(port: str, *options: str, **variables: str) -> "subprocess.Popen[str]":
        master = "--master-addr=127.0.0.1", f"--master-port={port}"
        return start(*TORCHRUN, *master, *options, EXAMPLE, **variables)

    together, port = weights(output(torchrun(free_port(), "--nproc-per-node=3"))), free_port()
    machines = [
        torchrun(port, "--nnodes=2", f"--node-rank={n}", f"--nproc-per-node={n + 1}", **variables)
        for n, variables in enumerate({"ALLFOLD_MACHINE": name} for name in "ab")
    ]
    assert len(together) == 1
    assert weights("".join(map(output, machines))) == together


def test_torchrun_restarts_a_job_whose_rank_was_killed(tmp_path: Path) -> None:
    text = """
        import os, signal, torch, torch.distributed as dist

        dist.init_process_group("allfold")
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        if (attempt, dist.get_rank()) == ("0", 1):
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(x := torch.ones(1))
        os.write(1, f"attempt {attempt}: {x.item()}\\n".encode())
    """
    master = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    options = "--nproc-per-node=2", "--max-restarts=1"
    said = output(start(*TORCHRUN, *master, *options, program(tmp_path, text)))
    assert said == "attempt 1: 2.0\n" * 2


@pytest.mark.parametrize("machines", [1, 2])
def test_spawned_processes_exit_cleanly_with_calls_pending(tmp_path: Path, machines: int) -> None:
    text = """
        import os, sys, torch, torch.distributed as dist

        def main(rank, port, machines):
            os.environ["ALLFOLD_MACHINE"] = str(rank % int(machines))
            dist.init_process_group("allfold", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
            dist.all_reduce(x := torch.ones(1))
            os.write(1, f"{x.item()}\\n".encode())
            dist.irecv(torch.ones(1), 1 - rank).get_future()
            dist.irecv(torch.ones(1), tag=1)
            for _ in range(3 * rank):
                dist.all_reduce(torch.ones(9, 9).t(), async_op=True).get_future()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, sys.argv[1:], 2)
    """
    said = output(start(sys.executable, program(tmp_path, text), free_port(), machines))
    assert said.count("2.0\n") == 2


def test_importing_pytorch_imports_none_of_allfold() -> None:
    text = "import sys, torch; print(torch.distributed.Backend.ALLFOLD, 'allfold' in sys.modules)"
    assert output(start(sys.executable, "-c", text)) == "allfold False\n"


def test_an_uneven_all_to_all_under_mpich() -> None:
    mpiexec = shutil.which(f"{os.environ.get('MPICH_PREFIX', '/usr')}/bin/mpiexec.hydra")
    if not mpiexec:
        pytest.skip("MPICH's mpiexec is missing")
    command = mpiexec, "-n", 3, sys.executable, HERE / "uneven_all_to_all.py", 2000
    assert "are right" in output(start(*command, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port()))


def test_a_quick_part_of_pytorchs_own_suite() -> None:
    names = """
        all_gather_coalesced_simple all_gather_object_subgroup all_reduce_sum_complex
        broadcast_full_group destroy_group gather irecv reduce_product scatter_checks
        send_recv_any_source send_recv_with_tag DistributedDataParallelCPU ddp_logging_data_cpu
        static_graph_api_cpu
    """
    tests = [f"test_{name}" for name in names.split()]
    said = output(start(sys.executable, HERE / "torch_suite.py", "--backend", "allfold", *tests))
    assert said.endswith(f"allfold: {{'passed': {len(tests)}}}\n")


@job(2, init=False)
def test_allfolds_trace_and_pytorchs_open_together_on_one_clock(me: Me) -> None:
    (traces := me.folder / "traces").mkdir(exist_ok=True)
    os.environ["ALLFOLD_TRACE"] = str(traces)
    me.init()
    with torch.profiler.profile() as profile:
        for group in (None, dist.new_group([0, 1]), None):
            dist.all_reduce(torch.ones(1 << 18), group=group)
    profile.export_chrome_trace(str(traces / f"pytorch{me.rank}.json"))
    dist.destroy_process_group()
    me.meet("written")

    def spans(path: Path, name: str) -> list[tuple[float, float]]:
        """Their starts and ends, in microseconds since 1970."""
        trace = json.loads(path.read_text())
        if isinstance(trace, list):
            events, origin_ns = trace, int(trace[0]["args"]["origin_unix_ns"])
        else:
            events, origin_ns = trace["traceEvents"], trace["baseTimeNanoseconds"]
        named = [(origin_ns / 1e3 + it["ts"], it["dur"]) for it in events if it["name"] == name]
        return sorted((begin, begin + length) for begin, length in named)

    [own] = traces.glob(f"allfold-*.p{me.rank}.json")
    outer = spans(traces / f"pytorch{me.rank}.json", "allfold:all_reduce")
    assert len(outer) == 3
    for (begin, end), inner in zip(outer, spans(own, "all_reduce"), strict=True):
        assert begin - 5000 < inner[0] < inner[1] < end + 5000

    if me.rank == 0:
        summary = sys.executable, "-m", "allfold", "trace", "summary"
        alone = json.loads(output(start(*summary, "--json", *traces.glob("allfold-*"))))
        together = json.loads(output(start(*summary, "--json", traces)))
        assert (together["warnings"], len(together["collectives"])) == ([], 3)
        assert together["spans"] >= alone["spans"] + 6
        # On two clocks, the run would seem to last for weeks.
        assert re.match(r"\d+ spans over [\d.]{1,4} m?s\n", output(start(*summary, traces)))
