"""GPyTorch's and linear_operator's own test cases."""

import unittest

import torch
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase
from linear_operator.operators import DiagLinearOperator
from linear_operator.test import linear_operator_test_case as upstream

import torchkernels as tk
from torchkernels.operators.kernel import KernelOperator

KERNELS = {
    "RBF": tk.RBFKernel,
    "Matern": tk.MaternKernel,
    "LearntMatern": lambda **options: tk.MaternKernel(1.3, learn_nu=True, **options),
    "RQ": tk.RQKernel,
    "Periodic": tk.PeriodicKernel,
    "Linear": tk.LinearKernel,
    "Polynomial": tk.PolynomialKernel,
    "Laplacian": tk.LaplacianKernel,
    "GammaRational": tk.GammaRationalKernel,
    "Wavelet": tk.WaveletKernel,
    "Scale": lambda **options: tk.ScaleKernel(tk.RBFKernel(**options)),
    "Composite": lambda **options: tk.RBFKernel(**options) * tk.CauchyKernel(**options) + tk.MaternKernel(**options),
}

for name, make in KERNELS.items():
    globals()[f"Test{name}Kernel"] = type(
        f"Test{name}Kernel",
        (BaseKernelTestCase, unittest.TestCase),
        {
            "create_kernel_no_ard": lambda self, make=make, **options: make(**options),
            "create_kernel_ard": lambda self, num_dims, make=make, **options: make(ard_num_dims=num_dims, **options),
        },
    )


class Fused:
    seed = 0
    should_call_cg = should_call_lanczos = should_call_lanczos_diagonalization = False
    batch = ()

    def setUp(self):
        super().setUp()
        self.enterContext(tk.settings.backend("numba"))

    def matern(self, *sizes):
        formula = tk.MaternKernel(1.5, ard_num_dims=3)(torch.zeros(1, 3)).evaluate_kernel().formula
        points = [torch.randn(*self.batch, size, 3, requires_grad=True) for size in sizes]
        return KernelOperator((1 + torch.rand(*self.batch, 3)).requires_grad_(), *points, formula=formula)

    def evaluate_linear_op(self, operator):
        weights, rows, columns = operator.parameters, operator.points[0], operator.points[-1]
        z = 3**0.5 * ((rows.unsqueeze(-2) - columns.unsqueeze(-3)) * weights[..., None, None, :]).norm(dim=-1)
        return (1 + z) * (-z).exp()


class TestRectangular(Fused, upstream.RectangularLinearOperatorTestCase, unittest.TestCase):
    def create_linear_op(self):
        return self.matern(5, 7)


class TestRectangularBatch(TestRectangular):
    batch = (2, 3)


class TestSquare(Fused, upstream.LinearOperatorTestCase, unittest.TestCase):
    def create_linear_op(self):
        return self.matern(5)


class TestSquareBatch(TestSquare):
    batch = (3,)


class TestNoisy(TestSquare):
    def create_linear_op(self):
        return self.matern(5) + DiagLinearOperator((2 + torch.rand(5)).requires_grad_())

    def evaluate_linear_op(self, operator):
        return super().evaluate_linear_op(operator.linear_ops[0]) + torch.diag(operator.linear_ops[1]._diag)
