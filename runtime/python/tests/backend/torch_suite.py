"""Runs PyTorch's own distributed suite, which ships in its package, on the CPU.

    python runtime/python/tests/backend/torch_suite.py [--size N] [--backend NAME] [PATTERN...]

It fails if a test fails on allfold, or if one passes on Gloo and is skipped on allfold though it
does not ask for Gloo by name. Those that do are then run on allfold too, for information: some
expect Gloo's own messages, or its name once more. With --backend it runs that one alone. The
patterns pick tests.
"""

import argparse
import ast
import fnmatch
import importlib.util
import json
import logging
import multiprocessing
import os
import subprocess
import sys
import tempfile
import unittest
from collections import Counter
from pathlib import Path
from typing import Any

SUITE = "torch.testing._internal.distributed.distributed_test"


def run(backend: str, name: str, size: int, patterns: list[str]) -> dict[str, str]:
    """The outcome of each test. The suite picks its tests by `name`, once, when it is imported."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(BACKEND=name, WORLD_SIZE=str(size), OMP_NUM_THREADS="1")
    # The suite looks for cards when it is imported, and a fork can't use them after that.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    from torch.testing._internal.common_distributed import DistTestCases

    for feature in ("gpu", "cuda", "ddp", "subgroup", "plugin"):
        DistTestCases.backend_feature[feature].add(backend)
    suite: Any = importlib.import_module(SUITE)
    suite.BACKEND = os.environ["BACKEND"] = backend

    class Test(suite.TestDistBackend, suite.DistributedTest._DistTestBase):  # type: ignore[misc]
        def setUp(self) -> None:
            super().setUp()
            # A fork saves each process the seconds of importing PyTorch.
            self._start_processes(multiprocessing.get_context("fork").Process)

    importlib.import_module("torch._dynamo")
    logging.getLogger(DistTestCases.__module__).setLevel(logging.WARNING)
    outcomes = {}
    for test in unittest.defaultTestLoader.getTestCaseNames(Test):
        if not patterns or any(fnmatch.fnmatch(test, pattern) for pattern in patterns):
            result = unittest.TestResult()
            Test(test).run(result)
            for _, trace in result.errors + result.failures:
                print(f"{test} has failed on {backend}:\n{trace}", flush=True)
            passed = "skipped" if result.skipped else "passed"
            outcomes[test] = passed if result.wasSuccessful() else "failed"
    return outcomes


def asking_for_gloo() -> set[str]:
    """The tests with a decorator that names Gloo."""
    package = importlib.util.find_spec("torch")
    assert package is not None
    assert package.origin is not None
    source = Path(package.origin).parents[1] / f"{SUITE.replace('.', '/')}.py"
    return {
        node.name
        for node in ast.walk(ast.parse(source.read_text()))
        if isinstance(node, ast.FunctionDef)
        and any("gloo" in ast.unparse(it).lower() for it in node.decorator_list)
    }


def run_apart(size: int, backend: str, *arguments: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "outcomes.json")
        options = f"--size={size}", f"--backend={backend}", f"--json={path}"
        subprocess.run([sys.executable, __file__, *options, *arguments])
        outcomes: dict[str, str] = json.loads(path.read_text())
        return outcomes


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=3)
    parser.add_argument("--backend")
    parser.add_argument("--name", help="the name by which --backend gets its tests")
    parser.add_argument("--json", type=Path, help="where --backend writes each test's outcome")
    parser.add_argument("patterns", nargs="*")
    arguments = parser.parse_args()
    size, backend, patterns = arguments.size, arguments.backend, arguments.patterns
    if backend:
        outcomes = run(backend, arguments.name or backend, size, patterns)
        print(f"{backend}: {dict(Counter(outcomes.values()))}")
        if arguments.json:
            arguments.json.write_text(json.dumps(outcomes))
        return "passed" in outcomes.values() and "failed" not in outcomes.values()

    ours, gloos = run_apart(size, "allfold", *patterns), run_apart(size, "gloo", *patterns)
    only_gloos = {name for name in gloos if gloos[name] == "passed" != ours[name]}
    by_name = only_gloos & asking_for_gloo()
    faults = (only_gloos - by_name) | {name for name in ours if ours[name] == "failed"}
    posed = run_apart(size, "allfold", "--name=gloo", *by_name) if by_name else {}
    print(f"{len(by_name)} that Gloo passes ask for it by name. On allfold, these have")
    for name, outcome in posed.items():
        print(f"  {outcome}: {name}")
    print(f"{len(faults)} fail or are missed on allfold:", *sorted(faults), sep="\n  ")
    return "passed" in ours.values() and not faults


if __name__ == "__main__":
    sys.exit(not main())
