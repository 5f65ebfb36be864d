"""Draws with covariance A⁻¹, by the Lanczos method under an iterative solver's preconditioner.

With W Wᵀ the preconditioner's inverse, M = WᵀAW is near the identity, and W M^-½ is a root of A⁻¹. M^-½ is an average
of shifted inverses, and no shifted system has a larger residual than M x = z. So the residual of conjugate gradients
bounds a draw's error in A's norm, whatever M's spectrum.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from linear_operator import settings as linear_settings
from torch import Tensor
from torch.linalg import vecdot

from .. import memory
from ..errors import SolverError
from .conjugate_gradients import Breakdown, Solution, Unconverged, conjugate_gradients, lanczos_spectra
from .iterative import Iterative
from .preconditioner.building import Preconditioner
from .recurrence import Map

_ROUNDING_MARGIN = 2  # Rounding may multiply the residual by this. The bound is several times the error.
_BASIS_SHARE = 2  # The Lanczos vectors may take half of the memory budget.


@torch.no_grad()
def inverse_draws(solver: Iterative, normals: Tensor, tolerance: float) -> Tensor:
    """(n, count) float64 draws with covariance A⁻¹, from (n, count) standard `normals`.

    Each is within `tolerance` of an exact draw, relative and in A's norm. Raises SolverError if that cannot be reached.
    """
    try:
        return solver.escalating(lambda: attempt_draws(solver, normals.double(), tolerance, checked=True))
    except Unconverged:
        raise SolverError(
            f"Draws at {solver.size:,} points did not converge in {linear_settings.max_cg_iterations.value()} "
            "iterations. Raise gpytorch.settings.max_cg_iterations, torchkernels.settings.memory_budget or the "
            "noise's lower bound."
        ) from None


def attempt_draws(solver: Iterative, normals: Tensor, tolerance: float, checked: bool) -> Tensor:
    """With the solver's products as they are. `checked` holds their rounding to the `tolerance` too."""
    root, cap = InverseRoot(solver.preconditioner), linear_settings.max_cg_iterations.value()
    narrow, wide = (
        root.around(partial(solver.multiply, covariance=own)) for own in (solver.covariance, solver.wide_covariance)
    )
    return root.apply(inverse_square_root(narrow, wide if checked else None, normals, tolerance, cap))


class InverseRoot:
    """W = Uᵀ(I − Gᵀ L⁻ᵀ(I + L)⁻¹ G), where L Lᵀ = I + G Gᵀ (Andrews, 1968)."""

    def __init__(self, preconditioner: Preconditioner) -> None:
        self.whitening, self.factor = preconditioner.whitening, preconditioner.factor
        inverse = preconditioner.inverse_core
        shifted = inverse + torch.eye(len(inverse), dtype=inverse.dtype, device=inverse.device)
        self.core = inverse.mT @ torch.linalg.solve_triangular(shifted, inverse, upper=False)

    def _deflate(self, vectors: Tensor, core: Tensor) -> Tensor:
        return vectors - (vectors.mT @ self.factor.mT @ core @ self.factor).mT if len(core) else vectors

    def apply(self, vectors: Tensor) -> Tensor:
        return self.whitening.apply_transposed(self._deflate(vectors, self.core.mT))

    def around(self, multiply: Map) -> Map:
        """The product with WᵀAW, from that with A."""
        return lambda vectors: self._deflate(self.whitening.apply(multiply(self.apply(vectors))), self.core)


def inverse_square_root(
    multiply: Map, check: Map | None, normals: Tensor, tolerance: float, limit: int, impatient: bool = False
) -> Tensor:
    """M^-½ normals. `check` is the product in float64, if rounding may matter. The rest is `conjugate_gradients`'."""
    allowed = tolerance**2 * vecdot(normals, normals, dim=0)
    room = memory.budget(normals.device) // (_BASIS_SHARE * torch.float32.itemsize * max(1, normals.numel()))
    basis: list[Tensor] = []

    def iterate(visit: Callable[[Tensor], None]) -> Solution:
        def unit_preconditioner(residual: Tensor) -> Tensor:
            visit(residual)
            return residual.clone()

        return conjugate_gradients(multiply, unit_preconditioner, normals, lambda _: allowed, limit, impatient)

    # M is well conditioned, so float32 holds its Lanczos vectors well enough.
    found = iterate(lambda residual: basis.append(residual.float()) if len(basis) < room else None)
    residual = found.residuals if check is None else normals - check(found.vectors)
    if not (vecdot(residual, residual, dim=0) <= _ROUNDING_MARGIN**2 * allowed).all():
        raise Breakdown
    weights, total = iter(_residual_weights(found).to(normals.device)), torch.zeros_like(normals)

    def add(residual: Tensor) -> None:
        if (weight := next(weights, None)) is not None:
            total.addcmul_(residual, weight)

    if len(basis) < len(found.steps):
        # What could not be kept is computed again.
        basis.clear()
        iterate(add)
    for residual in basis:
        add(residual)
    return total


def _residual_weights(found: Solution) -> Tensor:
    """(iterations, columns): M^-½ z as a sum of the residuals, which are the Lanczos vectors up to their lengths."""
    values, vectors, growth = lanczos_spectra(found, slice(None))
    weights = (vectors * vectors[:, :1] * values[:, None].rsqrt()).sum(-1)
    lengths = torch.nn.functional.pad(growth, (1, 0), value=1).cumprod(-1)
    return (weights / lengths.where(lengths > 0, math.inf)).mT
