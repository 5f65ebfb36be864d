"""Workloads on a kernel matrix: products, dense batches and diagonals."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

import torchkernels
from torchkernels.testing import relative_error

from .cells import LETTERS, OURS, Cell, make_kernel
from .measure import Job

CHECKED_ROWS, CHECKED_ENTRIES = 128, 2**24
_CLUSTERS = 40


def _points(kind: str, shape: tuple[int, ...], axes: int) -> Tensor:
    if kind == "uniform":
        return torch.rand(*shape, axes)
    if kind == "clustered":
        spreads = 10 ** (-1 - 2 * torch.rand(*shape, 1))
        return torch.rand(_CLUSTERS, axes)[torch.randint(_CLUSTERS, shape)] + torch.randn(*shape, axes) * spreads
    if kind == "letters":
        return torch.eye(LETTERS)[torch.randint(LETTERS, (*shape, axes // LETTERS))].flatten(-2)
    return torch.randn(*shape, axes) / axes**0.5


def _plain(name: str, x1: Tensor, x2: Tensor, v: Tensor, lengthscale: Tensor) -> Tensor:
    squared = sum(((x1[:, None, axis] - x2[None, :, axis]) / lengthscale) ** 2 for axis in range(x1.shape[-1]))
    z = (5 * squared).sqrt()
    matrix = (-squared / 2).exp() if name == "RBF" else (1 + z + z * z / 3) * (-z).exp()
    return (matrix * v.mT).sum(1, keepdim=True) if v.shape[-1] == 1 else matrix @ v


def _float64_twin(cell: Cell, kernel: Any, batch: dict[str, Any]) -> Any:
    """GPyTorch's kernel where there is one. Otherwise ours, which is then run on blocked torch."""
    twin = make_kernel(cell.kernel, "stock", cell.d, cell.lengthscale, **batch)
    return (twin or deepcopy(kernel)).to(next(kernel.parameters()).device, torch.float64)


def matrix_job(cell: Cell, library: str, device: torch.device) -> Job | None:
    dtype, shape = getattr(torch, cell.dtype), (cell.batch,) if cell.batch else ()
    batch = {"batch_shape": torch.Size(shape)} if shape else {}
    kernel = make_kernel(cell.kernel, library, cell.d, cell.lengthscale, **batch)
    if kernel is None:
        return None
    kernel.to(device, dtype)

    def points(count: int) -> Tensor:
        return _points(cell.data, (*shape, count), cell.d).to(device, dtype).requires_grad_(cell.backward == "all")

    x1 = points(cell.n)
    x2 = points(cell.m) if cell.m else x1
    outputs, rows = kernel.num_outputs_per_input(x1, x2), min(CHECKED_ROWS, CHECKED_ENTRIES // x2.shape[-2])
    v = torch.randn(*shape, outputs * x2.shape[-2], cell.columns).to(x1).requires_grad_(cell.backward == "all")
    built = kernel(x1, x2) if cell.reuse else None
    if library == "compile":
        torch.compiler.reset()
    compiled = torch.compile(_plain, dynamic=False) if library == "compile" else None

    def forward(kernel: Any = kernel, x1: Tensor = x1, x2: Tensor = x2, v: Tensor = v, timed: bool = True) -> Tensor:
        with torch.set_grad_enabled(cell.backward != "none"):
            if cell.work == "diagonal":
                return kernel(x1, diag=True).unsqueeze(-1)
            if compiled and timed:
                return compiled(cell.kernel, x1, x2, v, kernel.lengthscale[0])
            matrix = built if timed and cell.reuse else kernel(x1, x2)
            if cell.work == "dense" and timed:
                return matrix.to_dense()
            if timed:
                return matrix @ v
            # GPyTorch's product of lazy factors is approximate, and its dense cross-covariance is not.
            return matrix.to_dense() if cell.work == "dense" else matrix.to_dense() @ v

    if compiled:
        forward()

    def wanted(kernel: Any, x1: Tensor, v: Tensor) -> list[Tensor]:
        return [*kernel.parameters(), *([x1, v] if cell.backward == "all" else [])]

    # Only the first rows carry a cotangent, so that the reference needs no more. The work is the same.
    width = x2.shape[-2] if cell.work == "dense" else cell.columns
    cotangent = None
    if cell.backward != "none":
        cotangent = torch.zeros(*shape, cell.n, width, dtype=dtype, device=device)
        cotangent[..., :rows, :].normal_()

    def backward(out: Tensor | None) -> tuple[Tensor, ...]:
        return torch.autograd.grad(
            forward() if out is None else out, wanted(kernel, x1, v), cotangent, materialize_grads=True
        )

    def errors(result: Any) -> dict[str, float]:
        twin = _float64_twin(cell, kernel, batch)
        wide, wide_v = (tensor.detach().double().requires_grad_() for tensor in (x1, v))
        with torchkernels.settings.backend("torch"):
            expected = forward(twin, wide[..., :rows, :], x2.detach().double() if cell.m else wide, wide_v, timed=False)
        if cotangent is None:
            return {"error": relative_error(result[..., : outputs * rows, :], expected)}
        slopes = torch.autograd.grad(
            expected, wanted(twin, wide, wide_v), cotangent[..., :rows, :].double(), materialize_grads=True
        )
        return {"error": relative_error(*(torch.cat([part.flatten() for part in side]) for side in (result, slopes)))}

    if cotangent is None:
        return Job(lambda _: forward(), errors)
    return Job(backward, errors, forward if cell.work == "product" else lambda: None)


def within_contract(cell: Cell, record: dict[str, Any]) -> bool:
    values, gradients = torchkernels.testing.TOLERANCES[getattr(torch, cell.dtype)]
    return record["error"] <= (values if cell.backward == "none" else gradients)


def too_large(cell: Cell, library: str, memory: float) -> bool:
    """Whether a peer that stores the matrix and its temporaries would run out of memory."""
    if library in (OURS, "keops") or cell.work == "diagonal" or (library == "compile" and cell.columns == 1):
        return False
    copies = (
        2
        if library == "compile"
        else (6 if cell.backward == "none" else 11) * (cell.d if cell.kernel == "Periodic" else 1)
    )
    return copies * max(1, cell.batch) * cell.n * (cell.m or cell.n) * getattr(torch, cell.dtype).itemsize > memory
