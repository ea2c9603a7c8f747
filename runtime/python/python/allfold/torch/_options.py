"""What a program can choose, and where a process's rank then lives."""

from dataclasses import dataclass

import torch

from allfold import ConfigError

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Options:
    """The `pg_options` of `init_process_group` or `new_group`.

    Attributes:
        device: The device whose tensors this process will pass. On an NVIDIA card, allfold then
            works on them where they lie. The default is `device_id`, or else the current CUDA
            device if CUDA is in use by then. Tensors of other devices work too, through copies.
        piece_bytes: The size of the pieces in which tensors are copied through the host.
    """

    device: torch.device | str | None = None
    piece_bytes: int = 4 << 20

    def __post_init__(self) -> None:
        if self.piece_bytes < 1:
            raise ConfigError(f"piece_bytes is {self.piece_bytes}, but must be positive")


def place(options: Options) -> tuple[torch.device, int | None]:
    """The device of this process's rank, and its size of pieces if it may need any."""
    in_use = "cuda" if torch.cuda.is_initialized() else "cpu"  # type: ignore[no-untyped-call]
    device = torch.device(options.device or in_use)
    # ROCm's devices also say "cuda".
    if device.type == "cuda" and torch.version.hip is None:
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.device("cuda", index), None
    # Counting, unlike `is_available`, leaves CUDA fit for a fork.
    kind = torch.accelerator.current_accelerator()
    has_cards = kind is not None and torch.get_device_module(kind).device_count() > 0
    return HOST, options.piece_bytes if has_cards or device.type != "cpu" else None
