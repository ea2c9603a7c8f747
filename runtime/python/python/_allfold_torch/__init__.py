"""Tells PyTorch of allfold's backend.

`import torch` runs this wherever allfold is installed, and fails if this does. So it lies outside
the package, and imports none of that until a program asks for the backend.
"""

from typing import Any


def register() -> None:
    """Makes `init_process_group("allfold")` work. Calling it again does nothing."""
    import torch.distributed as dist

    if dist.is_available() and "allfold" not in dist.Backend.backend_list:
        # PyTorch would make it the default for any device that has none.
        devices = list(dist.Backend.default_device_backend_map)
        dist.Backend.register_backend("allfold", _create, extended_api=True, devices=devices)


def _create(group: Any, options: Any) -> Any:
    from allfold.torch._creation import create

    return create(group, options)
