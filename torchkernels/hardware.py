"""What the package needs to know of a device. Nothing here is timed, so it is the same in every run."""

from functools import cache
from typing import NamedTuple

import torch

KIB = 1024
# From the CUDA programming guide's table of arithmetic throughput, by compute capability.
_FAST_FLOAT64 = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}
_HALF_WIDTH = {(6, 0), (7, 0), (7, 5), (8, 0)}  # 64 float32 lanes in a multiprocessor, where the others have 128.
_ROCM_FAST_FLOAT64 = 9  # The major version of AMD's data centre cards.


class GPU(NamedTuple):
    capability: tuple[int, int]
    shared_memory: int
    """The bytes that one program may have."""
    processors: int
    is_rocm: bool = False

    @property
    def has_tensor_cores(self) -> bool:
        """As far as our Triton code can use them."""
        return self.capability >= (8, 0) and not self.is_rocm

    @property
    def lanes(self) -> int:
        return self.processors * (64 if self.is_rocm or self.capability in _HALF_WIDTH else 128)

    @property
    def float64_cost(self) -> int:
        """How many float32 operations take as long as one in float64."""
        if self.capability[0] == _ROCM_FAST_FLOAT64 if self.is_rocm else self.capability in _FAST_FLOAT64:
            return 2
        return 32 if self.is_rocm or self.capability < (8, 0) else 64


H100 = GPU((9, 0), 227 * KIB, 132)


@cache
def gpu(device: torch.device) -> GPU:
    """Triton's interpreter, which runs on the CPU, counts as an H100 with one multiprocessor."""
    if device.type != "cuda":
        return H100._replace(processors=1)
    found = torch.cuda.get_device_properties(device)
    shared = getattr(found, "shared_memory_per_block_optin", 0) or found.shared_memory_per_block
    return GPU((found.major, found.minor), shared, found.multi_processor_count, torch.version.hip is not None)


@cache
def has_float64(device: torch.device) -> bool:
    if device.type in ("cpu", "cuda"):
        return True
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True
