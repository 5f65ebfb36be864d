"""What the Triton tile loops are given and what they call, each against float64 torch."""

import math

import pytest
import torch
from catalogue import device_of

import torchkernels as tk
from torchkernels.backends.cuda import operands
from torchkernels.testing import relative_error

ON = device_of("triton")


def multiplied(factors, n, m):
    left, right = (side[..., : factors.used].double() for side in factors[:2])
    return (left @ right.mT * factors.units.unsqueeze(-1))[:, :n, :m]


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("size", "radius", "smooth", "coarse"),
    [(3, 1, True, False), (8, 50, True, False), (45, 1.9, False, False), (45, 9, True, False)]
    + [(size, 1.9, True, True) for size in (45, 54, 128)],
)
def test_squared_distances(size, radius, smooth, coarse, symmetric):
    x = torch.randn(2, 70, size, dtype=torch.float64, device=ON)
    x *= radius / x.norm(dim=-1).max()
    y = x if symmetric else torch.cat([x, x.roll(1, -1).repeat(1, 3, 1)], 1)
    factors, cuts, _, unrolled = operands.squared_distances(x, y, torch.float32, smooth)
    expected = (x.unsqueeze(2) - y.unsqueeze(1)).square().sum(-1)
    errors = (multiplied(factors, 70, y.shape[1]) - expected).abs()
    assert bool(unrolled) == coarse
    if coarse:
        left, right = factors.left[:, :70].double(), factors.right[:, : y.shape[1]].double()
        parts = [left.narrow(2, a, width) @ right.narrow(2, b, width).mT for own in unrolled for a, b, width in own]
        errors = errors.maximum((sum(parts) * factors.units[:, :70, None] - expected).abs())
    assert (errors <= 1e-7 * expected + radius**2 * (1e-6 if coarse else 1e-9)).all()
    assert (errors.diagonal(dim1=1, dim2=2) < cuts[:, :70] / 10).all()


@pytest.mark.parametrize(("size", "columns"), [(128, 1), (128, 11), (128, 64), (31, 11), (200, 11)])
def test_compact_data_on_many_axes(size, columns, tensor_cores):
    x, v = torch.randn(150, size, device=ON) / size**0.5 + 100, torch.randn(150, columns, device=ON)
    z = 5**0.5 * (x.double().unsqueeze(1) - x.double()).norm(dim=-1)
    with tk.settings.backend("triton"), torch.no_grad():
        found = tk.MaternKernel(lengthscale=1.0).to(ON)(x) @ v
    assert relative_error(found, (1 + z + z * z / 3) * (-z).exp() @ v.double()) < 1e-6


@pytest.mark.parametrize("peak", [1e-25, 1e25])
def test_products_keep_their_digits_under_any_peak_and_in_far_tails(peak):
    class Peaked(tk.DistanceKernel):
        decays = True

        def formula(self, r):
            return torch.exp(math.log(peak) - r**2)

    x, v = torch.randn(100, 2, device=ON), torch.randn(100, 3, device=ON)
    kernel, gaussian = Peaked(lengthscale=1.0).to(ON), tk.RBFKernel(lengthscale=0.5**0.5).to(ON)
    far = x / 10 + 5
    near_squares, far_squares = (torch.cdist(rows.double(), x.double()).square() for rows in (x, far))
    with tk.settings.backend("triton"), torch.no_grad():
        assert relative_error(kernel(x) @ v / peak, (-near_squares).exp() @ v.double()) < 1e-5
        assert relative_error(gaussian(far, x) @ v, (-far_squares).exp() @ v.double()) < 1e-5
        difference = gaussian(x) - tk.RBFKernel(lengthscale=0.5).to(ON)(x)
        assert relative_error(difference @ v, ((-near_squares).exp() - (-2 * near_squares).exp()) @ v.double()) < 1e-5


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
