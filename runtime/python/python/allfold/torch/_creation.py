"""Makes the process group that PyTorch asks for, and ends what is left at exit."""

import atexit
import dataclasses
import os
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from allfold import ConfigError
from allfold.torch._backend import Communicator, machine_name
from allfold.torch._gloo import Carrier
from allfold.torch._group import ProcessGroup
from allfold.torch._meeting import Member, meet
from allfold.torch._options import Options, place
from allfold.torch._runner import GRACE, Runner
from allfold.torch._staging import Stage
from allfold.torch._threads import WAITERS

# The runners that this process has made, in order. A child of `fork` starts with none.
_runners: "weakref.WeakKeyDictionary[Runner, None]" = weakref.WeakKeyDictionary()


def create(request: Any, options: object) -> ProcessGroup:
    """`request` is PyTorch's description of the group. Only its members get here."""
    if not isinstance(options, Options | None):
        raise ConfigError(f"pg_options must be allfold.torch.Options, not {type(options)}")
    members, timeout = list(request.global_ranks_in_group), request.timeout
    device_id = getattr(getattr(request, "process_group", None), "bound_device_id", None)
    world = dist.group.WORLD if members else None
    if not isinstance(world, ProcessGroup):
        world = None

    # A group with wishes of its own is built anew, and then has its own fate too.
    if (
        world is not None
        and options is None
        and members == sorted(members)
        and timeout in (world.timeout, dist.constants.default_pg_timeout)
    ):
        options, runner = world.options, world.runner.subgroup(members)
    else:
        options = options or (world.options if world else Options())
        # It is kept here and not bound, since PyTorch would then try to split the group.
        options = dataclasses.replace(options, device=options.device or device_id)
        runner = _build(request, options)
    _runners[runner] = None
    group = ProcessGroup(request.group_rank, request.group_size, runner, options, timeout)
    group.store = request.store
    return group


def _build(request: Any, options: Options) -> Runner:
    rank, size, members = request.group_rank, request.group_size, request.global_ranks_in_group
    timeout: timedelta = request.timeout
    is_renumbered = list(members) != list(range(len(members)))
    legend = f"ranks are numbered within the group {list(members)}" if is_renumbered else None
    device, piece_bytes = place(options)
    store = PrefixStore("allfold", request.store)
    job, everyone = meet(store, rank, size, Member(machine_name(), piece_bytes), timeout, legend)

    carrier = None
    if size > 1 and any(it.machine is None or it.machine != everyone[0].machine for it in everyone):
        carrier = Carrier(PrefixStore(f"{job}/gloo", store), rank, size, timeout)
    try:
        venue = carrier.relay if carrier else (job, rank, size)
        communicator = Communicator(venue, device.index, timeout, legend)
    except BaseException:
        if carrier:
            carrier.join(GRACE)
        raise
    # A call in pieces is several calls, so all ranks must cut alike.
    piece_bytes = min((it.piece_bytes for it in everyone if it.piece_bytes), default=None)
    return Runner(Stage(communicator, size, device, piece_bytes), carrier)


@atexit.register
def _close_all() -> None:
    """A thread that is still within PyTorch when the interpreter ends would abort the process."""
    for runner in reversed(list(_runners)):
        runner.close()
    WAITERS.join(GRACE)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_runners.clear)
