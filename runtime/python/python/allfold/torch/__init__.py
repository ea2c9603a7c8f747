"""A backend for `torch.distributed`.

    import torch.distributed as dist

    dist.init_process_group("allfold")

PyTorch finds the backend by itself. Import this only for its `Options`, or if
`TORCH_DEVICE_BACKEND_AUTOLOAD=0` keeps PyTorch from looking.
"""

from _allfold_torch import register as _register
from allfold.torch._group import ProcessGroup
from allfold.torch._options import Options

__all__ = ["Options", "ProcessGroup"]

_register()
