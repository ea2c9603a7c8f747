"""PyTorch's ways of training in parallel give what one process would compute."""

import copy
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch_jobs import Me, job, same

ANYWHERE = ("host", "machines", "cards")
WIDTH = 12


def network(seed: int = 0) -> nn.Sequential:
    torch.manual_seed(seed)
    layers = [nn.Linear(WIDTH, 20), nn.Tanh(), nn.Linear(20, WIDTH), nn.Linear(WIDTH, WIDTH)]
    return nn.Sequential(*layers).double()


def batch(step: int, size: int) -> Tensor:
    generator = torch.Generator().manual_seed(step)
    return torch.randn(size, 4, WIDTH, dtype=torch.float64, generator=generator)


def train(model: nn.Module, batches: list[Tensor]) -> None:
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for inputs in batches:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()


def trains_as_one_process(
    me: Me, model: nn.Module, tolerance: float = 1e-12, ranks_per_batch: int = 1
) -> None:
    batches = [batch(step, me.size // ranks_per_batch) for step in range(4)]
    train(model, [me.put(inputs[me.rank // ranks_per_batch]) for inputs in batches])
    train(alone := network(), batches)
    for actual, expected in zip(model.parameters(), alone.parameters(), strict=True):
        whole = getattr(actual, "full_tensor", actual.detach)()
        torch.testing.assert_close(whole.cpu(), expected, rtol=0, atol=tolerance)


@job(3, (*ANYWHERE, "cards-and-host"))
def test_ddp(me: Me) -> None:
    def wrapped(**options: Any) -> DistributedDataParallel:
        # The weights are rank 0's only after the broadcast.
        return DistributedDataParallel(network(me.rank).to(me.device), **options)

    trains_as_one_process(me, wrapped())
    trains_as_one_process(me, wrapped(bucket_cap_mb=0.001, gradient_as_bucket_view=True))
    trains_as_one_process(me, wrapped(find_unused_parameters=True))
    trains_as_one_process(me, wrapped(static_graph=True))
    (model := wrapped()).register_comm_hook(None, default_hooks.fp16_compress_hook)
    trains_as_one_process(me, model, 1e-3)
    state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2, min_compression_rate=0)
    (model := wrapped()).register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    trains_as_one_process(me, model, 1e-2)


@job(2)
def test_ddp_with_sparse_gradients(me: Me) -> None:
    table = nn.Embedding(5, 2, sparse=True)
    model = DistributedDataParallel(table)
    model(torch.tensor([me.rank, 4])).sum().backward()
    assert table.weight.grad is not None
    same(table.weight.grad.to_dense()[:, 0], torch.tensor([0.5, 0.5, 0, 0, 1]))


@job(4, ANYWHERE)
def test_fsdp2_and_checkpoints(me: Me) -> None:
    def sharded(seed: int, *shape: int) -> Any:
        names = ("replicate", "shard")[-len(shape) :]
        mesh = init_device_mesh(me.device.type, shape, mesh_dim_names=names)
        model = network(seed).to(me.device)
        fully_shard([model[0]], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    trains_as_one_process(me, sharded(0, 2, 2))
    trains_as_one_process(me, trained := sharded(0, 4))

    # Each is loaded into another layout.
    saves: Any = checkpoint
    saves.save(get_model_state_dict(trained), checkpoint_id=me.folder / "now")
    saves.async_save(get_model_state_dict(trained), checkpoint_id=me.folder / "later").result()
    for name in ("now", "later"):
        state = get_model_state_dict(model := sharded(1, 2, 2))
        saves.load(state, checkpoint_id=me.folder / name)
        set_model_state_dict(model, state)
        for actual, expected in zip(model.parameters(), trained.parameters(), strict=True):
            same(actual.full_tensor(), expected.full_tensor().cpu())


@job(4, ANYWHERE)
def test_dtensor(me: Me) -> None:
    mesh = init_device_mesh(me.device.type, (2, 2), mesh_dim_names=("data", "tensor"))
    whole = torch.arange(35.0).view(5, 7)
    x = distribute_tensor(me.put(whole * (me.rank == 0)), mesh, [Shard(0), Shard(1)])
    for layout in ([Shard(1), Shard(0)], [Replicate(), Shard(1)], [Shard(0), Shard(0)]):
        same(x.redistribute(mesh, layout).full_tensor(), whole)
    partial = type(x).from_local(me.put(whole), mesh, [Partial(), Partial("avg")])
    same(partial.redistribute(mesh, [Shard(0), Shard(1)]).full_tensor(), 2 * whole)

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(network().to(me.device), mesh["tensor"], plan)
    trains_as_one_process(me, fully_shard(model, mesh=mesh["data"]), ranks_per_batch=2)


@job(3, (*ANYWHERE, "cards-and-host"))
def test_pipelining(me: Me) -> None:
    def loss(output: Tensor, target: Tensor) -> Tensor:
        return (output - target).square().mean()

    inputs, target = batch(0, 6).flatten(0, 1), batch(1, 6).flatten(0, 1)
    layers = (slice(0, 2), slice(2, 3), slice(3, 4))[me.rank]
    loss((alone := network())(inputs), target).backward()  # type: ignore[no-untyped-call]
    for kind in (ScheduleGPipe, Schedule1F1B):
        part = copy.deepcopy(network()[layers]).to(me.device)
        schedule = kind(PipelineStage(part, me.rank, me.size, me.device), 6, loss_fn=loss)
        schedule.step(*[me.put(inputs)] * (me.rank == 0), target=me.put(target))
        for actual, expected in zip(part.parameters(), alone[layers].parameters(), strict=True):
            assert actual.grad is not None
            torch.testing.assert_close(actual.grad.cpu(), expected.grad, rtol=0, atol=1e-12)


@job(2)
def test_compiled_functional_collectives(me: Me) -> None:
    functional: Any = dist._functional_collectives

    @torch.compile(backend="aot_eager", fullgraph=True)
    def exchange(x: Tensor) -> Any:
        x = functional.all_gather_tensor(x + 1, 0, dist.group.WORLD)
        x = functional.all_to_all_single(x, None, None, dist.group.WORLD)
        x = functional.all_reduce(x, "sum", dist.group.WORLD)
        return 2 * functional.reduce_scatter_tensor(x, "sum", 0, dist.group.WORLD)

    same(exchange(torch.full((2,), float(me.rank))), torch.full((2,), 12.0))
