"""Context managers in GPyTorch's style. Nothing needs them by default."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from linear_operator.settings import _value_context

BACKENDS = ("auto", "torch", "numba", "triton")


class backend(_value_context):
    """Chooses what evaluates kernels. A named backend is used at every size, or raises with the reason.

    "auto" takes Triton on CUDA and Numba on the CPU, and blocked torch for small problems and other devices.
    """

    _global_value = "auto"

    def __init__(self, value: str) -> None:
        if value not in BACKENDS:
            raise ValueError(f"backend must be one of {BACKENDS}, not {value!r}.")
        super().__init__(value)


class process_group(_value_context):
    """Shares each product and gradient among the ranks of a `torch.distributed` group.

    Every rank must make the same calls on the same inputs, and each gets the whole result.
    """

    _global_value: Any = None


class memory_budget(_value_context):
    """The bytes that a Cholesky factorisation or a preconditioner may take.

    The default, None, is a quarter of the device's or the container's memory, up to 2 GiB on the CPU and 20 on CUDA.
    """

    _global_value: int | None = None


def current() -> tuple[str, Any]:
    """The backend and process group in force."""
    return backend.value(), process_group.value()


@contextmanager
def restored(saved: tuple[str, Any]) -> Iterator[None]:
    """Lets a backward pass run as its forward pass did, after the user's `with` block has ended."""
    with ExitStack() as stack:
        if saved != current():
            stack.enter_context(backend(saved[0]))
            stack.enter_context(process_group(saved[1]))
        yield
