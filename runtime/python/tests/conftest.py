"""The groups that tests share.

The modules that `test_processes.py` lists also run under `allfold launch`, where each process has
one of the group's three ranks. So their tests reach the ranks through `group.run`.
"""

import os

import pytest

import allfold

RANKS = 1 if "ALLFOLD_PROCESSES" in os.environ else 3


@pytest.fixture(scope="session")
def cpu():
    with allfold.Group(devices="cpu", ranks=RANKS, timeout=30) as group:
        yield group


@pytest.fixture(scope="session")
def gpu():
    with allfold.Group.for_tests(RANKS) as group:
        yield group


@pytest.fixture(params=["cpu", "gpu"])
def group(request):
    return request.getfixturevalue(request.param)
