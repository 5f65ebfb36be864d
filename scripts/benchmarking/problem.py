"""A cell's data and parameters, which all libraries share, and the right answers for them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import gpytorch
import torch
from torch import Tensor

import torchkernels as tk
from torchkernels.testing import relative_error

from .cells import OURS, Cell
from .data import load_data
from .models import adam, losses, make_model

FITTING_POINTS, TERRAIN_FITTING_POINTS = {"cpu": 2000, "cuda": 4000}, 10_000
FACTORISED_ROWS = {"cpu": 16_000, "cuda": 50_000}  # Three float64 matrices of this size fit in 8 and in 80 GB.
CHECKED_BY_FACTOR, CHECKED_BY_SOLVES = 1000, 32
_BLOCK_ROWS, _SPARSE_ROWS = 256, 50_000
_STATES: dict[Cell, dict[str, Tensor]] = {}  # A step and a prediction share one fit.


class Blockwise(gpytorch.kernels.Kernel):
    """Spares a stock kernel its temporaries, each of which is as large as the matrix."""

    def __init__(self, kernel: Any) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        if diag:
            return self.kernel(x1, x2, diag=True)
        matrix = x1.new_empty(*x1.shape[:-1], x2.shape[-2])
        for block, rows in zip(matrix.split(_BLOCK_ROWS, -2), x1.split(_BLOCK_ROWS, -2), strict=True):
            block.copy_(self.kernel(rows, x2).to_dense())
        return matrix


class Problem:
    def __init__(self, cell: Cell, folder: Path, device: torch.device) -> None:
        self.cell, self.device, self.data = cell, device, load_data(cell, folder, device)
        rows = self.data.y.numel() // max(1, cell.batch)
        self.factorised = rows <= (_SPARSE_ROWS if cell.model == "SGPR" else FACTORISED_ROWS[device.type])
        self.checked = CHECKED_BY_FACTOR if self.factorised and cell.model != "gradients" else CHECKED_BY_SOLVES

    @cached_property
    def state(self) -> dict[str, Tensor]:
        cell, (x, y, *_) = self.cell, self.data
        key = cell.model_copy(update={"work": "step", "group": "", "peers": (), "headline": ""})
        if key in _STATES:
            return _STATES[key]
        torch.manual_seed(0)
        if cell.fitted is True:
            size = TERRAIN_FITTING_POINTS if cell.data == "terrain" else FITTING_POINTS[self.device.type]
            adam(model := make_model(cell, OURS, x[:size], y[:size]))
        else:
            model = make_model(cell, OURS, x, y)
        if cell.fitted == "fully":
            tk.fit(model)
        return _STATES.setdefault(key, model.state_dict()) if cell.fitted else model.state_dict()

    def model(self, library: str) -> Any:
        """A new one. None if `library` has no such kernel."""
        if (model := make_model(self.cell, library, self.data.x, self.data.y)) is not None:
            model.load_state_dict(self.state)
        return model

    @contextmanager
    def reference(self, state: dict[str, Tensor] | None = None) -> Iterator[Any]:
        """The model in float64: GPyTorch's own under a Cholesky factor, or ours where that would not fit."""
        x, y = self.data.x.double(), self.data.y.double()
        model = make_model(self.cell, "stock" if self.factorised else OURS, x, y)
        model.load_state_dict(state or self.state)
        if self.factorised and self.cell.model in ("exact", "trend", "deep", "network"):
            model.kernel = Blockwise(model.kernel)
        # Each matrix of the points' size is factorised. Tasks and inducing points keep their exact shortcuts.
        size = self.data.y.numel() if self.cell.model == "gradients" else x.shape[-2]
        exact = gpytorch.settings.max_cholesky_size(size) if self.factorised else nullcontext()
        with torch.no_grad(), exact:
            yield model

    @cached_property
    def exact_losses(self) -> Tensor:
        with self.reference() as model:
            return losses(model)

    @cached_property
    def exact_moments(self) -> tuple[Tensor, Tensor | None]:
        """At the first test points. Observed gradients get no variances, which take a solve for each axis."""
        with self.reference() as model:
            posterior = model.eval()(self.data.test_x[: self.checked].double())
            return posterior.mean, None if self.cell.model == "gradients" else posterior.variance

    def prediction_errors(self, moments: tuple[Tensor, Tensor | None]) -> dict[str, float]:
        (mean, variance), level = self.exact_moments, self.data.y.mean(0)
        found = {
            "rmse": (moments[0] - self.data.test_y).square().mean().sqrt().item(),
            "mean_error": relative_error(moments[0][: self.checked] - level, mean - level),
        }
        if variance is not None:
            errors = (moments[1][: self.checked] / variance - 1).abs()
            found |= {"median_variance_error": errors.median().item(), "worst_variance_error": errors.max().item()}
        return found
