"""Trains a small network with DDP, and checks that the weights have the same bits every time.

    torchrun --nproc-per-node 3 examples/python/ddp.py

With three ranks, a sum's bits depend on its order. Most backends choose that by where an element
lies in DDP's bucket, so the bucket size changes the result. Pass `gloo` to see that.
"""

import hashlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def train(device: torch.device, bucket_mib: float) -> tuple[str, float, float]:
    """A digest of the weights, and the first and the last loss."""
    torch.manual_seed(0)
    teacher = nn.Linear(32, 1).requires_grad_(False)
    layers = [nn.Linear(32, 96), nn.Tanh(), nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 1)]
    model = DistributedDataParallel(nn.Sequential(*layers).to(device), bucket_cap_mb=bucket_mib)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    torch.manual_seed(1 + dist.get_rank())
    losses = []
    for _ in range(60):
        inputs = torch.randn(64, 32)
        loss = (model(inputs.to(device)) - teacher(inputs).to(device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    return hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16], losses[0], losses[-1]


def main() -> None:
    device = torch.device("cpu")
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        index = int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count()
        torch.accelerator.set_device_index(index)
        device = torch.device(accelerator.type, index)
    dist.init_process_group(sys.argv[1] if sys.argv[1:] else "allfold")

    digests = []
    for bucket_mib in (25, 25, 0.02, 0.0001):
        digest, first, last = train(device, bucket_mib)
        assert last < first / 10, f"the loss only went from {first} to {last}"
        digests.append(digest)
        if dist.get_rank() == 0:
            print(f"buckets of {bucket_mib} MiB: loss {first:.3f} to {last:.5f}, weights {digest}")

    everyones: list[list[str]] = [[]] * dist.get_world_size()
    dist.all_gather_object(everyones, digests)
    dist.destroy_process_group()
    if len({digest for theirs in everyones for digest in theirs}) > 1:
        sys.exit("the weights differ")


if __name__ == "__main__":
    main()
