"""What the Triton tile loops are given and what they call, each against float64 torch."""

import math

import pytest
import torch
from catalogue import device_of

import torchkernels as tk
from torchkernels.backends.cuda import operands

ON = device_of("triton")


def multiplied(factors, n, m):
    left, right = (side[..., : factors.used].double() for side in factors[:2])
    return (left @ right.mT * factors.units.unsqueeze(-1))[:, :n, :m]


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("size", "radius", "smooth", "coarse"),
    [(3, 1, True, False), (8, 50, True, False), (45, 1.9, True, True), (45, 1.9, False, False), (45, 9, True, False)],
)
def test_squared_distances(size, radius, smooth, coarse, symmetric):
    x = torch.randn(2, 70, size, dtype=torch.float64, device=ON)
    x *= radius / x.norm(dim=-1).max()
    y = x if symmetric else torch.cat([x, x.roll(1, -1).repeat(1, 3, 1)], 1)
    factors, cuts, _ = operands.squared_distances(x, y, torch.float32, smooth)
    expected = (x.unsqueeze(2) - y.unsqueeze(1)).square().sum(-1)
    errors = (multiplied(factors, 70, y.shape[1]) - expected).abs()
    assert (factors.used < factors.left.shape[-1]) == coarse
    assert (errors <= 1e-7 * expected + radius**2 * (1e-6 if coarse else 1e-9)).all()
    assert (errors.diagonal(dim1=1, dim2=2) < cuts[:, :70] / 10).all()


def test_inner_products_of_rows_and_axes_of_any_magnitude():
    axes, rows = torch.logspace(-10, 10, 21), torch.logspace(-9, 9, 70).unsqueeze(-1)
    left, right = (torch.randn(2, 70, 21) * axes * rows).to(ON), (torch.randn(2, 300, 21) / axes).to(ON)
    expected = left.double() @ right.double().mT
    errors = multiplied(operands.inner_products(left, right), 70, 300) - expected
    assert (errors.norm(dim=-1) < 3e-7 * expected.norm(dim=-1)).all()


@pytest.mark.parametrize("function", [torch.sqrt, torch.exp2])
def test_float64_functions_over_their_whole_range(function):
    class Plain(tk.DotProductKernel):
        def formula(self, t):
            return function(t)

    special = [0.0, -1.0, math.inf, -math.inf, math.nan, 1e-307, 1e308, 1023.9, 1024.0, -1021.5, -2000.0]
    t = torch.cat([torch.randn(60).double() * 200, torch.logspace(-300, 300, 61, dtype=torch.float64)])
    t = torch.cat([t, t.new_tensor(special)]).to(ON)
    kernel = Plain().to(t)
    with tk.settings.backend("triton"), torch.no_grad():
        actual, expected = kernel(t, t.new_ones(1)).to_dense()[:, 0], function(t * kernel.variance[0])
    torch.testing.assert_close(actual, expected, rtol=1e-15, atol=0, equal_nan=True)
