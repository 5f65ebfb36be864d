"""A kernel that is exactly 0 beyond its lengthscale."""

from functools import lru_cache
from typing import Any

import gpytorch
from torch import Tensor

from ..formula.graph import Expr, clamp, polynomial
from .declared import FormulaKernel
from .hyperparameters import Hyperparameter, Value
from .namesakes import drop_in
from .pair import Pair

# GPyTorch 1.15 has j for j² at q = 2. Ours stands for its class, in composites too, and so must agree with it.
_POWER_OF_J = 1 if gpytorch.__version__.startswith("1.15.") else 2


@lru_cache(maxsize=256)
def _wendland(r: Expr, j: int, q: int) -> Expr:
    """Rasmussen and Williams (2006), equation 4.21."""
    coefficients: list[list[float]] = [
        [],
        [j + 1],
        [j + 2, (j**_POWER_OF_J + 4 * j + 3) / 3],
        [j + 3, (6 * j**2 + 36 * j + 45) / 15, (j**3 + 9 * j**2 + 23 * j + 15) / 15],
    ]
    r = clamp(r, high=1)
    return (1 - r) ** (j + q) * polynomial(r, [1, *coefficients[q]])


@drop_in
class PiecewisePolynomialKernel(FormulaKernel, gpytorch.kernels.PiecewisePolynomialKernel):
    """(1 − r)₊^(j + q) times a polynomial of degree q, where j = ⌊d/2⌋ + q + 1. A drop-in for GPyTorch's.

    Args:
        q: The smoothness: 0, 1, 2 or 3.
    """

    lengthscale = Hyperparameter(None, per_axis=True)
    positive_definite = decays = True

    def __init__(self, q: int = 2, *, lengthscale: Value | None = None, **options: Any) -> None:
        if q not in (0, 1, 2, 3):
            raise ValueError(f"q must be 0, 1, 2 or 3, not {q!r}.")
        super().__init__(lengthscale=lengthscale, **options)
        self.q = int(q)

    def express(self, pair: Pair, **values: Tensor) -> Expr:
        return _wendland(pair.distance(values["lengthscale"].reciprocal()), pair.num_dims // 2 + self.q + 1, self.q)

    def settings_repr(self) -> dict[str, Any]:
        return {"q": self.q}
