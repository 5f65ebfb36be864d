"""Diagonalises each factor of a Kronecker product with one noise: the method for grids and for many tasks."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from .accuracy import EPSILON, LOSS_TOLERANCE, Goal, ill_conditioned, indefinite, require_finite
from .covariance import KroneckerTerms, widened
from .derivatives import first_order
from .interface import Answer, LogDensity, Solver


def kronecker_product(multipliers: Sequence[Callable[[Tensor], Tensor]], widths: Sequence[int], rhs: Tensor) -> Tensor:
    """(A ⊗ B ⊗ …) @ rhs, given each factor's product and its number of columns."""
    columns = rhs.shape[-1]
    for multiply, width in zip(multipliers, widths, strict=True):
        # Each factor's axis comes first in turn, and then moves to the back.
        rest = rhs.shape[-2] // max(1, width)
        product = multiply(rhs.reshape(*rhs.shape[:-2], width, rest * columns))
        rhs = product.unflatten(-1, (rest, columns)).transpose(-3, -2).flatten(-3, -2)
    return rhs


def _times(matrices: Sequence[Tensor], rhs: Tensor) -> Tensor:
    return kronecker_product([matrix.matmul for matrix in matrices], [matrix.shape[-1] for matrix in matrices], rhs)


class Diagonalised(Solver):
    def __init__(self, terms: KroneckerTerms) -> None:
        what = "The log density of a diagonalised Kronecker product"
        self.matrices = [first_order(widened(factor).to_dense(), what) for factor in terms.factors]
        self.noise = first_order(terms.noise.double(), what)
        for matrix in self.matrices:
            require_finite(covariance=matrix)
        spectra = [torch.linalg.eigh(matrix) for matrix in self.matrices]
        # Eigenvalues have stable gradients, and eigenvectors do not.
        self.vectors = [spectrum.eigenvectors.detach() for spectrum in spectra]
        values = reduce(
            lambda a, b: (a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2), [spectrum.eigenvalues for spectrum in spectra]
        )
        self.values = values.unsqueeze(-1) + self.noise
        self.batch_shape = self.values.shape[:-2]
        smallest, largest = torch.aminmax(self.values.detach(), dim=-2)
        if not (smallest * LOSS_TOLERANCE > EPSILON * largest).all():
            raise (
                ill_conditioned("its eigenvalues") if (smallest > 0).all() else indefinite("an eigenvalue is negative")
            )

    def _whitened(self, rhs: Tensor) -> Tensor:
        return _times([vectors.mT for vectors in self.vectors], rhs) * self.values.detach().rsqrt()

    def _answer(self, rhs: Tensor, goal: Goal | None = None) -> Answer:
        half = self._whitened(rhs)
        return Answer(_times(self.vectors, half * self.values.detach().rsqrt()), half.square().sum(-2))

    def _log_density(self, rhs: Tensor) -> LogDensity:
        solution, energy = self._answer(rhs.detach())
        # 2bᵀx − xᵀAx is stationary in x, and so has the quadratic term's gradient with x held fixed.
        stationary = (solution * (2 * rhs - _times(self.matrices, solution) - self.noise * solution)).sum(-2)
        return LogDensity(energy + (stationary - stationary.detach()), self.values.log().sum((-2, -1)), solution)
