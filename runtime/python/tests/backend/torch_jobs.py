"""Runs a test in each process of a job.

The processes are forked from a server that has imported PyTorch, so a job starts in a moment.
"""

import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import emulated_device
import pytest
import torch
import torch.distributed as dist

import allfold.torch

DEADLINE_S = 120
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"]
)

# Where the ranks and their tensors are. `machines` has the first ranks on one and the rest apart.
# In `emulated` all ranks but 1 have the emulated device, and in `cards-and-host` a real one.
SETTINGS = ("host", "machines", "emulated", "cards", "cards-and-host")


@dataclass(frozen=True)
class Me:
    """A process of a job."""

    rank: int
    size: int
    setting: str
    folder: Path

    @property
    def device(self) -> torch.device:
        accelerator = torch.accelerator.current_accelerator()
        if self.setting == "cards" or (self.setting == "cards-and-host" and self.rank != 1):
            assert accelerator is not None
            return torch.device(accelerator.type, self.rank % torch.accelerator.device_count())
        is_emulated = self.setting == "emulated" and self.rank != 1
        return emulated_device.DEVICE if is_emulated else torch.device("cpu")

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on this rank's device."""
        if self.device == emulated_device.DEVICE:
            return emulated_device.upload(tensor)
        return tensor.to(self.device, copy=True)

    def init(self, seconds: float = 60, name: str = "store") -> None:
        options = None
        if self.device == emulated_device.DEVICE:
            options = allfold.torch.Options(self.device, piece_bytes=4096)
        elif self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device.index)
        dist.init_process_group(
            "allfold",
            f"file://{self.folder / name}",
            timedelta(seconds=seconds),
            self.size,
            self.rank,
            pg_options=options,
        )

    def meet(self, name: str, ranks: Sequence[int] | None = None) -> None:
        """Waits for `ranks` without the backend."""
        (self.folder / f"{name}.{self.rank}").touch()
        while not all((self.folder / f"{name}.{it}").exists() for it in ranks or range(self.size)):
            time.sleep(0.005)


def same(actual: torch.Tensor, expected: torch.Tensor) -> None:
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


def job(
    size: int, settings: Sequence[str] = ("host",), *, init: bool = True, killed: int | None = None
) -> Callable[[Callable[[Me], None]], Any]:
    """Makes a test of a function that `size` processes run, of which rank `killed` must be."""

    def decorate(body: Callable[[Me], None]) -> Any:
        @pytest.mark.parametrize("setting", settings)
        def test(setting: str) -> None:
            if setting.startswith("cards") and not torch.accelerator.is_available():
                pytest.skip("PyTorch has no accelerator")
            with tempfile.TemporaryDirectory() as folder:
                ranks = [Me(rank, size, setting, Path(folder)) for rank in range(size)]
                _run([(me, body.__module__, body.__name__, init) for me in ranks], killed)

        test.body = body  # type: ignore[attr-defined]
        return test

    return decorate


def _run(arguments: list[Any], killed: int | None) -> None:
    processes = [CONTEXT.Process(target=_main, args=it) for it in arguments]
    expected = [-signal.SIGKILL if rank == killed else 0 for rank in range(len(processes))]
    for process in processes:
        process.start()
    until = time.monotonic() + DEADLINE_S
    while time.monotonic() < until and any(process.is_alive() for process in processes):
        if any(
            it.exitcode not in (None, code) for it, code in zip(processes, expected, strict=True)
        ):
            until = min(until, time.monotonic() + 2)
        time.sleep(0.01)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
        process.join()
    failures = sorted(arguments[0][0].folder.glob("failure.*"))
    if codes != expected:
        texts = "".join(f"\n{path.name}: {path.read_text()}" for path in failures)
        pytest.fail(f"the ranks ended with {codes}{texts}", pytrace=False)


def _main(me: Me, module: str, name: str, init: bool) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    if me.setting == "machines":
        os.environ["ALLFOLD_MACHINE"] = str(min(me.rank // 2 if me.size > 2 else me.rank, 1))
    try:
        body = getattr(importlib.import_module(module), name).body
        if init:
            me.init()
        body(me)
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException:
        (me.folder / f"failure.{me.rank}").write_text(traceback.format_exc())
        os._exit(1)
