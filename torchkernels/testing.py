"""The battery that every kernel here passes. Run it on your own with `check_kernel`."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from . import settings

Reference = Callable[[Any, Tensor, Tensor], Tensor]
"""(kernel, x, y) -> k(x, y), for float64 points that broadcast against each other: (..., n, 1, d), (..., 1, m, d).

For a kernel with several outputs at each point, it gives the whole matrix."""

TOLERANCES = {torch.float32: (1e-5, 1e-4), torch.float64: (1e-12, 1e-10)}
"""The accuracy contract for values and for gradients."""


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """‖actual − expected‖ / ‖expected‖."""
    if actual.shape != expected.shape:
        raise AssertionError(f"The shape is {tuple(actual.shape)}, and should be {tuple(expected.shape)}.")
    difference = (actual.detach().to(expected) - expected.detach()).norm()
    return 0.0 if difference == 0 else (difference / expected.detach().norm()).item()


def check_kernel(
    kernel: Any,
    reference: Reference | None = None,
    *,
    num_dims: int = 3,
    backend: str = "auto",
    dtype: torch.dtype = torch.float32,
    device: str | torch.device = "cpu",
    tolerances: tuple[float, float] | None = None,
    inputs: Callable[[Tensor], Tensor] = lambda points: points,
) -> None:
    """Raises AssertionError unless `kernel` keeps the accuracy contract on `backend`.

    Checks matrices, diagonals, slices, products, all their gradients, batches, definiteness and copying, on strided
    inputs with repeated points, at sizes that divide no tile.

    Args:
        reference: An independent formula in differentiable torch. Without one, the kernel is compared with itself on
            the torch backend in float64, which finds faults of precision but not mistakes in its formula.
        tolerances: For values and for gradients, in place of the contract's.
        inputs: Turns random points of about unit length into ones that the kernel accepts, such as categories.
    """
    kernel = deepcopy(kernel).to(device, dtype)
    with settings.backend(backend):
        _Battery(kernel, reference, num_dims, tolerances or TOLERANCES[dtype], inputs).run()


class _Battery:
    def __init__(
        self,
        kernel: Any,
        reference: Reference | None,
        num_dims: int,
        tolerances: tuple[float, float],
        inputs: Callable[[Tensor], Tensor],
    ) -> None:
        self.kernel, self.reference, self.num_dims, self.tolerances = kernel, reference, num_dims, tolerances
        self.wide, self.inputs = deepcopy(kernel).double(), inputs
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        """Strided, and the same in both dtypes."""
        values = torch.randn(*shape[:-1], 2 * shape[-1], generator=self.generator, dtype=torch.float32)
        return values.to(next(self.kernel.parameters()))[..., ::2]

    def points(self, *shape: int) -> Tensor:
        return self.inputs(self.random(*shape, self.num_dims).mul_(self.num_dims**-0.5))

    def expected(self, x1: Tensor, x2: Tensor) -> Tensor:
        if self.reference is not None:
            return self.reference(self.wide, x1.unsqueeze(-2), x2.unsqueeze(-3))
        with settings.backend("torch"):
            return self.wide(x1, x2).to_dense()

    def require(self, what: str, error: float, gradient: bool = False) -> None:
        if not error <= self.tolerances[gradient]:
            raise AssertionError(f"{self.kernel}: {what} is off by {error:.2e}, over {self.tolerances[gradient]:.0e}.")

    def compare(self, what: str, use: Callable[..., Tensor], points: Sequence[Tensor], *vectors: Tensor) -> None:
        """Compares `use(matrix, *vectors)` and all its gradients."""
        ours = [tensor.detach().requires_grad_() for tensor in (*points, *vectors)]
        wide = [tensor.detach().double().requires_grad_() for tensor in ours]
        actual = use(self.kernel(*ours[: len(points)]), *ours[len(points) :])
        expected = use(self.expected(wide[0], wide[len(points) - 1]), *wide[len(points) :])
        self.require(what, relative_error(actual, expected))
        weights = self.random(*actual.shape)
        slopes = [
            torch.autograd.grad(value, [*inputs, *kernel.parameters()], weights.to(value), materialize_grads=True)
            for value, inputs, kernel in ((actual, ours, self.kernel), (expected, wide, self.wide))
        ]
        for place in range(len(ours)):
            self.require(
                f"the gradient of {what} in argument {place}", relative_error(slopes[0][place], slopes[1][place]), True
            )
        parameter_slopes = [torch.cat([slope.flatten() for slope in side[len(ours) :]]) for side in slopes]
        self.require(f"the gradient of {what} in the parameters", relative_error(*parameter_slopes), True)

    def run(self) -> None:
        x, y = self.points(71), self.points(83)
        x[5] = x[4] = y[70]
        outputs = self.kernel(x).size(-1) // len(x)
        with torch.no_grad():
            matrix, expected = self.kernel(x).to_dense(), self.expected(x.double(), x.double())
            self.require("an entry", ((matrix - expected).abs().max() / expected.abs().max()).item())
            self.require("the diagonal", relative_error(self.kernel(x, diag=True), expected.diagonal(dim1=-2, dim2=-1)))
            self.require(
                "a slice", relative_error(self.kernel(x)[..., 2:69, 1::2].to_dense(), expected[..., 2:69, 1::2])
            )
            self.require("a copy", relative_error(deepcopy(self.kernel)(x).to_dense(), expected))
            if self.kernel.is_positive_definite(self.num_dims):
                eigenvalues = torch.linalg.eigvalsh(expected)
                self.require("definiteness", (-eigenvalues.min() / eigenvalues.max()).item())
        self.compare("K(x, y)", lambda matrix: matrix.to_dense(), [x, y])
        self.compare("K(x, x) @ v", lambda matrix, v: matrix @ v, [x], self.random(71 * outputs, 3))
        batch = (1,) * len(self.kernel.batch_shape)
        self.compare(
            "a batch of K(x, y) @ v",
            lambda matrix, v: matrix @ v,
            [self.points(2, *batch, 35), y[40:]],
            self.random(43 * outputs, 1),
        )
