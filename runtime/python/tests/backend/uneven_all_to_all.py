"""An uneven `all_to_all_single` of rows of 172 floats under MPICH, with nothing sent to oneself.

export MASTER_ADDR=127.0.0.1 MASTER_PORT=29500
mpiexec -n 16 python uneven_all_to_all.py 2000        # about so many rows for each peer
mpiexec -n 2 python uneven_all_to_all.py 3200000      # over 2 GiB in one message, 9 GiB in all
"""

import os
import sys
from collections.abc import Iterator

import torch
import torch.distributed as dist

WIDTH = 172
BLOCK_ROWS = 1 << 16


def count(sender: int, receiver: int, rows: int) -> int:
    if sender == receiver or (sender + receiver) % 7 == 6:
        return 0
    return rows + (37 * sender + 101 * receiver) % 997


def blocks(sender: int, receiver: int, rows: int) -> Iterator[torch.Tensor]:
    """A message, in which each element depends on its place and on the two ranks."""
    end = count(sender, receiver, rows)
    for start in range(0, end, BLOCK_ROWS):
        places = torch.arange(start * WIDTH, min(end, start + BLOCK_ROWS) * WIDTH)
        # Floats hold these exactly, and the period is prime.
        yield ((places + 7919 * sender + 104_729 * receiver) % 16_777_213).float().view(-1, WIDTH)


def main() -> None:
    rank, size, rows = int(os.environ["PMI_RANK"]), int(os.environ["PMI_SIZE"]), int(sys.argv[1])
    torch.set_num_threads(1)
    dist.init_process_group("allfold", "env://", rank=rank, world_size=size)
    sent = [count(rank, peer, rows) for peer in range(size)]
    received = [count(peer, rank, rows) for peer in range(size)]

    source, start = torch.empty(sum(sent), WIDTH), 0
    for block in (it for peer in range(size) for it in blocks(rank, peer, rows)):
        source[start:][: len(block)] = block
        start += len(block)
    target = torch.full((sum(received), WIDTH), torch.nan)
    dist.all_to_all_single(target, source, received, sent)
    start = 0
    for block in (it for peer in range(size) for it in blocks(peer, rank, rows)):
        assert torch.equal(target[start:][: len(block)], block), f"from row {start}"
        start += len(block)
    assert start == len(target)

    dist.barrier()
    if rank == 0:
        print(f"{size} processes are right; rank 0's longest message was {max(sent) * WIDTH * 4} B")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
