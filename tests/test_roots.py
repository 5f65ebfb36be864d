"""Draws with the inverse of a covariance, against its dense factor."""

import math

import gpytorch
import pytest
import torch

import torchkernels as tk
from torchkernels.errors import SolverError
from torchkernels.solvers.iterative import Iterative
from torchkernels.solvers.roots import inverse_draws


def system(size, axes, dtype, noise=1e-2):
    covariance = tk.MaternKernel(1.5, lengthscale=0.3).to(dtype)(torch.rand(size, axes, dtype=dtype))
    covariance = covariance.evaluate_kernel().detach()
    matrix = covariance.type(torch.float64).to_dense() + noise * torch.eye(size)
    return Iterative(covariance, torch.full((size,), noise), math.inf), torch.linalg.cholesky(matrix)


@pytest.mark.parametrize(("axes", "dtype"), [(2, torch.float32), (6, torch.float64)])
def test_draws_from_the_identity_are_a_root_of_the_inverse(axes, dtype):
    solver, factor = system(250, axes, dtype)
    white = factor.mT @ inverse_draws(solver, torch.eye(250), 1e-3)
    assert (white @ white.mT - torch.eye(250)).abs().max() < 2e-3


def test_the_tolerance_bounds_the_error_also_when_the_basis_is_not_kept():
    solver, factor = system(600, 6, torch.float64, 1e-5)
    normals = torch.randn(600, 4).index_fill(1, torch.tensor(3), 0)
    exact = inverse_draws(solver, normals, 1e-7)
    assert not exact[:, 3].any()
    for tolerance in (1e-1, 1e-3):
        found = inverse_draws(solver, normals, tolerance)
        assert ((factor.mT @ (found - exact)).norm(dim=0) <= tolerance * normals.norm(dim=0)).all()
    with tk.settings.memory_budget(2**15):
        assert torch.allclose(inverse_draws(solver, normals, 1e-3), found, atol=1e-5 * found.abs().max())


def test_too_few_iterations_raise():
    solver, _ = system(600, 6, torch.float64, 1e-5)
    with gpytorch.settings.max_cg_iterations(2), pytest.raises(SolverError, match="did not converge"):
        inverse_draws(solver, torch.randn(600, 3), 1e-4)
