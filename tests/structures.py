"""Exact GPs with one of our kernels somewhere in them, and a dense float64 reference for any of them."""

import copy
import math
import warnings

import gpytorch
import torch
from gpytorch import kernels as stock
from gpytorch import likelihoods
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import KroneckerProductLinearOperator

import torchkernels as tk

TASKS = 2
PAIR = torch.Size([TASKS])


class Structured(gpytorch.models.ExactGP):
    """`covariance(kernels, x)` builds the prior, and `dense(kernels, x)` the same from dense matrices."""

    def __init__(self, x, y, likelihood, kernels, covariance, dense):
        super().__init__(x, y, likelihood)
        self.kernels, self.covariance, self.dense = torch.nn.ModuleList(kernels), covariance, dense

    def forward(self, x):
        covariance = self.covariance(self.kernels, x)
        if isinstance(covariance, MultivariateNormal):
            return covariance
        if isinstance(self.likelihood, likelihoods.MultitaskGaussianLikelihood):
            return MultitaskMultivariateNormal(x.new_zeros(*x.shape[:-1], TASKS), covariance)
        return MultivariateNormal(x.new_zeros(covariance.shape[:-1]), covariance)


def quietly(make, *args, **kwargs):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return make(*args, **kwargs)


def first(kernels, x):
    return quietly(lambda: kernels[0](x).evaluate_kernel()) if is_deprecated(kernels[0]) else kernels[0](x)


def is_deprecated(kernel):
    return isinstance(kernel, stock.AdditiveStructureKernel | stock.ProductStructureKernel)


def dense(kernel, x):
    """By GPyTorch's rules for composites, but on dense matrices, so that no operator's algebra takes part."""
    if isinstance(kernel, stock.ScaleKernel):
        return dense(kernel.base_kernel, x) * kernel.outputscale[..., None, None]
    if isinstance(kernel, stock.AdditiveKernel | stock.ProductKernel | stock.LCMKernel):
        parts = [dense(part, x) for part in getattr(kernel, "kernels", None) or kernel.covar_module_list]
        return math.prod(parts) if isinstance(kernel, stock.ProductKernel) else sum(parts)
    if isinstance(kernel, stock.MultitaskKernel):
        return torch.kron(dense(kernel.data_covar_module, x), kernel.task_covar_module._eval_covar_matrix())
    if is_deprecated(kernel):
        axes = dense(kernel.base_kernel, x.mT.unsqueeze(-1))
        return axes.sum(0) if isinstance(kernel, stock.AdditiveStructureKernel) else axes.prod(0)
    with tk.settings.backend("torch"):
        return kernel.forward(*tk.RBFKernel.select(kernel, x, x)).to_dense()


def interleaved(blocks):
    return sum(
        torch.kron(block, torch.diag(unit)) for block, unit in zip(blocks, torch.eye(TASKS).to(blocks[0]), strict=True)
    )


def by_task(kernels, x):
    return [MultivariateNormal(x.new_zeros(len(x)), kernel(x)) for kernel in kernels]


def from_batch(kernels, x):
    return MultitaskMultivariateNormal.from_batch_mvn(MultivariateNormal(x.new_zeros(TASKS, len(x)), kernels[0](x)))


def axes(x):
    return x.mT.unsqueeze(-1)


def label(x):
    return (x[:, :1].float().view(torch.int32) % TASKS).long()


class Unfused(stock.PiecewisePolynomialKernel):
    """A user's subclass of a stock kernel, which stays dense."""


class Squared(tk.MaternKernel):
    def forward(self, x1, x2, **options):
        return super().forward(x1, x2, **options).pow(2)


class Warped(stock.Kernel):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x1, x2, **options):
        return self.base.forward(x1.flip(-1), x2.flip(-1), **options)


def kinds(length, d):
    """name -> (tasks, whether it stays matrix-free, kernels, [covariance, dense covariance])."""

    def matern(nu=2.5, **options):
        return tk.MaternKernel(nu, lengthscale=length, **options)

    def rbf(**options):
        return tk.RBFKernel(lengthscale=2 * length, **options)

    def theirs(make=stock.RBFKernel, **options):
        return make(**options).initialize(lengthscale=3 * length)

    def line(**options):
        return tk.LinearKernel(offset=1.0, **options)

    def index():
        return stock.IndexKernel(TASKS)

    def hadamard(k, x):
        return dense(k[0], x) * k[1](label(x)).to_dense()

    each = torch.Size([d])
    return {
        "plain": (0, True, lambda: [tk.ScaleKernel(matern())]),
        "smooth": (0, True, lambda: [tk.ScaleKernel(rbf())]),
        "general order": (0, True, lambda: [tk.ScaleKernel(matern(3.3))]),
        "periodic": (0, True, lambda: [tk.PeriodicKernel(period_length=3 * length) * rbf()]),
        "line": (0, True, lambda: [line()]),
        "trend": (0, True, lambda: [line() + matern()]),
        "batch": (0, True, lambda: [tk.ScaleKernel(matern(batch_shape=PAIR))]),
        "stock sum": (0, True, lambda: [stock.ScaleKernel(matern()) + stock.ScaleKernel(rbf())]),
        "stock product": (0, True, lambda: [stock.ScaleKernel(matern()) * stock.ScaleKernel(rbf())]),
        "stock first": (0, True, lambda: [theirs() * matern(1.5) + stock.ConstantKernel()]),
        "stock line first": (0, True, lambda: [stock.LinearKernel() + matern()]),
        "dense term": (0, False, lambda: [theirs(Unfused) + matern()]),
        "dense factor": (0, False, lambda: [stock.ScaleKernel(theirs(Unfused) * matern())]),
        "subclass": (0, False, lambda: [tk.ScaleKernel(Squared(lengthscale=length))]),
        "wrapper": (0, True, lambda: [stock.ScaleKernel(Warped(matern()))]),
        "additive structure": (0, True, lambda: [quietly(stock.AdditiveStructureKernel, matern(), d)]),
        "product structure": (0, True, lambda: [quietly(stock.ProductStructureKernel, matern(), d)]),
        "SKI": (0, True, lambda: [stock.ScaleKernel(stock.GridInterpolationKernel(matern(), 40 // d, d))]),
        "SKI plus ours": (0, True, lambda: [stock.GridInterpolationKernel(rbf(), 40 // d, d) + matern()]),
        "sum of axes": (
            0,
            True,
            lambda: [stock.ScaleKernel(matern(batch_shape=each))],
            lambda k, x: k[0](axes(x)).sum(-3),
            lambda k, x: dense(k[0], axes(x)).sum(-3),
        ),
        "product of axes": (
            0,
            True,
            lambda: [stock.ScaleKernel(matern(batch_shape=each))],
            lambda k, x: k[0](axes(x)).prod(-3),
            lambda k, x: dense(k[0], axes(x)).prod(-3),
        ),
        "sum in forward": (
            0,
            True,
            lambda: [theirs(), matern()],
            lambda k, x: k[0](x) + k[1](x),
            lambda k, x: dense(k[0], x) + dense(k[1], x),
        ),
        "formed in forward": (
            0,
            False,
            lambda: [matern()],
            lambda k, x: k[0](x).to_dense().add(1e-4 * torch.eye(len(x)).to(x)),
            lambda k, x: dense(k[0], x) + 1e-4 * torch.eye(len(x)).to(x),
        ),
        "index first": (0, True, lambda: [matern(), index()], lambda k, x: k[1](label(x)).mul(k[0](x)), hadamard),
        "multitask": (TASKS, True, lambda: [tk.MultitaskKernel(matern(), TASKS)]),
        "multitask line": (TASKS, True, lambda: [tk.MultitaskKernel(line(), TASKS)]),
        "stock multitask": (TASKS, True, lambda: [stock.ScaleKernel(stock.MultitaskKernel(rbf(), TASKS))]),
        "multitask product": (
            TASKS,
            True,
            lambda: [stock.MultitaskKernel(rbf(), TASKS) * tk.MultitaskKernel(matern(), TASKS)],
        ),
        "LCM": (TASKS, True, lambda: [stock.LCMKernel([matern(), rbf()], TASKS)]),
        "Kronecker": (
            TASKS,
            True,
            lambda: [matern(), tk.RBFKernel()],
            lambda k, x: KroneckerProductLinearOperator(k[0](x), k[1](torch.arange(TASKS).to(x))),
            lambda k, x: torch.kron(dense(k[0], x), dense(k[1], torch.arange(TASKS).to(x))),
        ),
        "independent": (
            TASKS,
            True,
            lambda: [stock.ScaleKernel(matern(batch_shape=PAIR), batch_shape=PAIR)],
            from_batch,
            lambda k, x: interleaved(dense(k[0], x)),
        ),
        "independent lines": (
            TASKS,
            True,
            lambda: [line(batch_shape=PAIR)],
            from_batch,
            lambda k, x: interleaved(dense(k[0], x)),
        ),
        "independent kernels": (
            TASKS,
            True,
            lambda: [matern(), rbf()],
            lambda k, x: MultitaskMultivariateNormal.from_independent_mvns(by_task(k, x)),
            lambda k, x: interleaved([dense(kernel, x) for kernel in k]),
        ),
    }


KINDS = list(kinds(1.0, 1))
MATRIX_FREE = [name for name, kind in kinds(1.0, 1).items() if kind[1]]


def build(name, n, d=2, noise=1e-2, length=0.2, offset=0.0, spread=1.0, height=1.0, noise_rank=0, dtype=torch.float32):
    """A model with `n` observations on [offset, offset + spread]ᵈ, and test points among and just beyond them."""
    tasks, _, make, *covariances = kinds(length * spread, d)[name]
    n //= tasks or 1
    unit = torch.cat([torch.rand(n, d), 1.1 * torch.rand(6, d)])
    outputs = tasks or (TASKS if name == "batch" else 1)
    y = torch.stack([(6 * unit[:n] + task).sin().sum(1) + 0.05 * torch.randn(n) for task in range(outputs)], 1) * height
    x, positive = (offset + spread * unit).to(dtype), gpytorch.constraints.Positive()
    if tasks:
        likelihood = likelihoods.MultitaskGaussianLikelihood(tasks, noise_rank, noise_constraint=positive)
        if noise_rank:
            likelihood.task_noise_covar_factor.data *= noise**0.5
        else:
            likelihood.task_noises = noise * torch.rand(tasks).add(0.1)
    else:
        likelihood, y = likelihoods.GaussianLikelihood(noise_constraint=positive), y.mT.squeeze(0)
    likelihood.noise = torch.tensor(noise)
    covariances = covariances or (first, lambda k, x: dense(k[0], x))
    model = Structured(x[:n], y, likelihood, make(), *covariances).to(dtype)
    for raw in model.kernels.parameters():
        raw.data += 0.05 * torch.randn_like(raw)
    return model, x[n:]


def reference(model, new=None):
    """The loss, or the means and variances at `new`, without the targets that are NaN. And the float64 model."""
    wide = copy.deepcopy(model).double().train()
    x, y, likelihood = wide.train_inputs[0], wide.train_targets, wide.likelihood
    joint = wide.dense(wide.kernels, x if new is None else torch.cat([x, new.double()]))
    if isinstance(likelihood, likelihoods.MultitaskGaussianLikelihood):
        tasks = likelihood.task_noise_covar if likelihood.rank else likelihood.task_noises.diag()
        y, noise = y.flatten(), torch.kron(torch.eye(len(x)).to(x), tasks + likelihood.noise * torch.eye(TASKS).to(x))
    else:
        noise = likelihood.noise * torch.eye(len(x)).to(x)
    size, results = len(noise), []
    for matrix, targets in zip(joint.reshape(-1, *joint.shape[-2:]), y.reshape(-1, size), strict=True):
        seen = (~targets.isnan()).nonzero()[:, 0]
        root = torch.linalg.cholesky((matrix[:size, :size] + noise)[seen][:, seen])
        half = torch.linalg.solve_triangular(
            root, torch.cat([targets[seen, None], matrix[seen, size:]], 1), upper=False
        )
        loss = half[:, 0].square().sum() / 2 + root.diagonal().log().sum() + len(seen) * math.log(2 * math.pi) / 2
        results.append(
            [loss / size, half[:, 1:].mT @ half[:, 0], matrix.diagonal()[size:] - half[:, 1:].square().sum(0)]
        )
    loss, mean, variance = (torch.stack(parts).flatten() for parts in zip(*results, strict=True))
    return (loss, wide) if new is None else (mean, variance)


def loss(model):
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return -mll(model.train()(*model.train_inputs), model.train_targets).flatten()


def errors(model, new, gradients=False):
    """Each as a share of what docs/solver.md allows."""
    with torch.no_grad():
        (expected_loss, _), (mean, variance) = reference(model), reference(model, new)
    with torch.set_grad_enabled(gradients):
        found = loss(model)
        posterior = model.eval()(new.clone().requires_grad_(gradients))
        ratios = (posterior.lazy_covariance_matrix.diagonal().flatten() / variance - 1).abs()
    # float32 cannot show a large loss to 0.005.
    resolution = 4 * torch.finfo(torch.float32).eps * expected_loss.abs()
    shares = {
        "loss": ((found - expected_loss).abs() / (0.005 + resolution)).max(),
        "mean": (posterior.mean.flatten() - mean).norm() / mean.norm() / 1e-3,
        "median variance": ratios.median() / 0.01,
        "worst variance": ratios.max() / 0.05,
    }
    return {name: share.item() for name, share in shares.items()}
