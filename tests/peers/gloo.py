"""Times allfold's backend beside Gloo, on CPU tensors, and prints the tables of docs/pytorch.md.

    python tests/peers/gloo.py [--processes N] [--apart] [--rounds N] [--sizes BYTES...] [WORK...]

It needs a release build of the package. Both backends run in the same processes, on the same
tensors, and take turns. In each round a backend makes calls back to back for a set time, and gives
the median of its slowest process. The table has the median over the rounds, and the range of the
rounds' speed-ups. A size is that of a call's larger tensor. With --apart, allfold is told that each
process is on a machine of its own, and so moves its bytes through Gloo, over loopback.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import allfold.torch  # noqa: F401 - It registers the backend, also where the package is not installed.

Call = Callable[[], object]

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
ROUND_S = 0.1
FEWEST_CALLS = 3


def collective(name: str, size_bytes: int, groups: list[Any]) -> list[Call]:
    whole, other = torch.zeros(size_bytes // 4), torch.zeros(size_bytes // 4)
    part = torch.zeros(len(whole) // dist.get_world_size())
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    calls: dict[str, Callable[..., object]] = {
        "all_reduce": partial(dist.all_reduce, whole),
        "all_gather": partial(gather, whole, part),
        "reduce_scatter": partial(scatter, part, whole),
        "all_to_all": partial(dist.all_to_all_single, other, whole),
        "broadcast": partial(dist.broadcast, whole, 0),
    }
    return [partial(calls[name], group=group) for group in groups]


def ddp_step(group: Any) -> Call:
    """One sample through 16 layers with 4 MiB of weights each. With no group, no DDP."""
    model: nn.Module = nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(16)])
    if group is not None:
        model = nn.parallel.DistributedDataParallel(
            model, process_group=group, gradient_as_bucket_view=True
        )
    optimizer, inputs = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(1, 1024)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).sum().backward()
        optimizer.step()

    return step


def slowest(seconds: float) -> float:
    dist.all_reduce(value := torch.tensor(seconds, dtype=torch.float64), dist.ReduceOp.MAX)
    return value.item()


def median_time(call: Call, count: int) -> float:
    dist.barrier()
    times = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return slowest(statistics.median(times))


def show(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 999e-6 else f"{seconds * 1e3:.3g} ms"


def compare(work: str, size: str, calls: list[Call], rounds: int) -> None:
    counts = [max(FEWEST_CALLS, int(ROUND_S / median_time(call, FEWEST_CALLS))) for call in calls]
    times = [list(map(median_time, calls, counts)) for _ in range(rounds)]
    medians = [show(statistics.median(column)) for column in zip(*times, strict=True)]
    gains = sorted(row[1] / row[0] for row in times)
    gain = f"{statistics.median(gains):.2f} ({gains[0]:.2f} to {gains[-1]:.2f})"
    work += f", which takes {medians[2]} without DDP" if medians[2:] else ""
    if dist.get_rank() == 0:
        print(f"| {work}", size, *medians[:2], f"{gain} |", sep=" | ", flush=True)


def serve(rank: int, folder: str, arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    if arguments.apart:
        os.environ["ALLFOLD_MACHINE"] = str(rank)
    dist.init_process_group("allfold", f"file://{folder}/store", None, arguments.processes, rank)
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    for work in arguments.work:
        if work == "ddp":
            compare("a DDP step", "64 MiB", list(map(ddp_step, [*groups, None])), arguments.rounds)
            continue
        for size in arguments.sizes:
            name = f"{size >> 20} MiB" if size >> 20 else f"{size / 1024:g} KiB"
            compare(f"`{work}`", name, collective(work, size, groups), arguments.rounds)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--apart", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sizes", type=int, nargs="+", default=[4 << 10, 1 << 20, 64 << 20])
    parser.add_argument("work", nargs="*", default=[*COLLECTIVES, "ddp"])
    arguments = parser.parse_args()
    if unknown := set(arguments.work) - {*COLLECTIVES, "ddp"}:
        parser.error(f"{unknown.pop()} is none of {', '.join(COLLECTIVES)} and ddp")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    print(f"{arguments.processes} processes on {os.cpu_count()} cores, PyTorch {torch.__version__}")
    print("\n| work | size | allfold | Gloo | speed-up |\n" + "| --- " * 5 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        start: Any = torch.multiprocessing.start_processes
        method = "fork" if sys.platform == "linux" else multiprocessing.get_start_method()
        start(serve, (folder, arguments), arguments.processes, start_method=method)


if __name__ == "__main__":
    main()
