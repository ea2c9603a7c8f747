"""How the members of a group meet through PyTorch's store.

A store can outlive a job: torchrun keeps it over restarts, and a program can make its default group
twice. So no key is trusted unless it has a random name from this very meeting:

1. Each rank puts a random token under its number, over any older one.
2. Rank 0 answers each token that it finds with a random name for the job, until all have come.
3. Each rank, once its own token is answered, says who it is under that name.
"""

import json
import secrets
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import timedelta

from torch._C._distributed_c10d import Store

import allfold

_LONGEST_NAP_S = 0.05


@dataclass(frozen=True)
class Member:
    """What each tells the others."""

    machine: str | None
    piece_bytes: int | None


def meet(
    store: Store, rank: int, size: int, own: Member, timeout: timedelta, legend: str | None
) -> tuple[str, list[Member]]:
    """Waits for all ranks, and gives a new name for their job, and what each has told."""
    start, token = time.monotonic(), secrets.token_hex(16)

    def wait_for(find_missing: Callable[[], list[int]]) -> None:
        while missing := find_missing():
            waited = time.monotonic() - start
            if waited > timeout.total_seconds():
                ranks = f"rank{'s' * (len(missing) > 1)} {', '.join(map(str, missing))}"
                why = f"timed out after {timeout.total_seconds():g}s: {ranks} never came"
                raise allfold.TimeoutError(
                    f"making a process group {why}" + (f" ({legend})" if legend else "")
                )
            time.sleep(min(_LONGEST_NAP_S, waited / 8))

    if rank == 0:
        job = token
    else:
        store.set(f"token/{rank}", token)
        wait_for(lambda: [] if store.check([f"answer/{token}"]) else [0])
        job = store.get(f"answer/{token}").decode()
    store.set(f"{job}/{rank}", json.dumps(asdict(own)))
    missing, answered = list(range(size)), set[str]()

    def look() -> list[int]:
        missing[:] = [other for other in missing if not store.check([f"{job}/{other}"])]
        for other in missing if rank == 0 else []:
            if store.check([f"token/{other}"]):
                theirs = store.get(f"token/{other}").decode()
                if theirs not in answered:
                    store.set(f"answer/{theirs}", job)
                    answered.add(theirs)
        return missing

    wait_for(look)
    return job, [Member(**json.loads(store.get(f"{job}/{other}"))) for other in range(size)]
