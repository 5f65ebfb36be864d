"""The products of a kernel matrix's derivatives with a vector."""

import functools
import operator

import pytest
import torch
from catalogue import BACKENDS, device_of

import torchkernels as tk
from torchkernels.testing import relative_error

KERNELS = {
    "a batch": lambda: tk.ScaleKernel(tk.MaternKernel(1.5, ard_num_dims=2), batch_shape=torch.Size([2])),
    "a table and a shared weight": lambda: tk.MaternKernel(1.2, learn_nu=True) * tk.LinearKernel(),
    "a long sum": lambda: functools.reduce(operator.add, [tk.RBFKernel(lengthscale=1 + i / 9) for i in range(33)]),
}


def by_autograd(matrix, rhs):
    def product(parameters):
        return (matrix._like(parameters, *matrix.points).to_dense() @ rhs[..., None])[..., 0]

    parameters = matrix.parameters.detach().clone()
    directions = torch.eye(parameters.shape[-1]).to(parameters)
    columns = parameters.new_zeros(*matrix.shape[:-1], len(directions))
    with tk.settings.backend("torch"):
        for j in matrix.formula.learnable:
            columns[..., j] = torch.autograd.functional.jvp(product, parameters, directions[j].expand_as(parameters))[1]
    return columns


@pytest.mark.parametrize("backend", ["auto", *BACKENDS])
@pytest.mark.parametrize("name", KERNELS)
def test_tangents(name, backend):
    if name == "a long sum" and backend != "numba":
        pytest.skip("Compiled backends share the code that splits it.")
    x, y = torch.rand(40, 2, device=device_of(backend)).double().split([25, 15])
    matrix = KERNELS[name]().to(x)(x, y).evaluate_kernel()
    rhs = torch.randn(*matrix.batch_shape, 15).to(x)
    with tk.settings.backend(backend):
        found = matrix.tangents(rhs)
    assert not found.requires_grad
    assert relative_error(found, by_autograd(matrix, rhs)) < 1e-9


def test_tangents_of_skipped_tiles():
    x, left, right = torch.rand(2500, 2) * 300, torch.randn(2500), torch.randn(2500)
    matrix = tk.ScaleKernel(tk.MaternKernel(ard_num_dims=2))(x).evaluate_kernel()
    (expected,) = torch.autograd.grad(left @ (matrix @ right), matrix.parameters)
    assert matrix.density() < 0.5
    assert relative_error(left @ matrix.tangents(right), expected) < 1e-4
