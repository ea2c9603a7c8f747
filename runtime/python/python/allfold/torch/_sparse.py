"""The sum of sparse tensors, which DDP needs for sparse embeddings."""

from collections.abc import Callable

import torch
from torch import Tensor

from allfold.torch._options import HOST
from allfold.torch._request import Request, shape_of
from allfold.torch._staging import Stage, mark_caller


def sum_sparse(stage: Stage, tensor: Tensor) -> Callable[[], None]:
    """A job that gathers every rank's entries, and adds them on the host, in rank order."""
    caller = mark_caller(Request("all_reduce", [tensor._values()], ()))

    def gather(part: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
        parts = [part.new_empty(shape) for shape in shapes]
        stage.run(Request("all_gather", [part], parts, shape_of(tensor)), None)
        return parts

    def job() -> None:
        if caller:
            caller.synchronize()
        own = tensor.detach().to(HOST).coalesce()
        indices, values = own.indices(), own.values()
        counts = gather(torch.tensor([len(values)], device=HOST), [(1,)] * stage.size)
        all_indices = gather(indices, [(len(indices), int(count)) for count in counts])
        all_values = gather(values, [(int(count), *values.shape[1:]) for count in counts])
        entries = torch.cat(all_indices, dim=1), torch.cat(all_values)
        total = torch.sparse_coo_tensor(*entries, own.shape, device=HOST, check_invariants=True)
        with torch.no_grad():
            tensor.copy_(total.coalesce().to(tensor.device))
        # The program may read it on any stream next.
        if copied := mark_caller(Request("all_reduce", [tensor._values()], ())):
            copied.synchronize()

    return job
