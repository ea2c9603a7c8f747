"""Data, foreign arrays and child processes for the tests."""

import contextlib
import shutil
import subprocess
import sys
import sysconfig
import textwrap

import ml_dtypes
import numpy as np

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]


def data(rank, shape, dtype=np.float32):
    """What a rank puts in. Sums and products of three such arrays are exact in every float type."""
    return np.random.default_rng(rank).integers(0, 6, shape).astype(dtype)


def total(shape, dtype=np.float32, ranks=range(3)):
    return np.sum([data(rank, shape, np.int64) for rank in ranks], axis=0).astype(dtype)


def same(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes(), f"{actual} is not {expected}"


class DLPack:
    """An array that has DLPack alone."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldDLPack(DLPack):
    """One from before DLPack had versions."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def python(source, *arguments):
    """The command that runs `source`, with the usual imports."""
    imports = "import os, signal, sys, time\nimport allfold, numpy as np\n"
    return [sys.executable, "-c", imports + textwrap.dedent(source), *map(str, arguments)]


def command(*arguments):
    """The `allfold` command: the script that was installed with the package, if there is one."""
    script = shutil.which("allfold", path=sysconfig.get_path("scripts"))
    return [*([script] if script else [sys.executable, "-m", "allfold"]), *map(str, arguments)]


def launched(processes, program, *options):
    return command("launch", "-n", processes, *options, "--", *program)


def run(program, status=0, **options):
    result = subprocess.run(program, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


@contextlib.contextmanager
def started(program):
    pipe = subprocess.PIPE
    with subprocess.Popen(program, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()
