"""Joint draws, judged by whitening them with a dense float64 factor of their covariance."""

import contextlib
import math
import warnings

import gps
import gpytorch
import pytest
import torch
from gpytorch import settings
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.utils.warnings import NumericalWarning

import torchkernels as tk
from torchkernels.errors import IndefiniteKernelError, SolverError
from torchkernels.operators.posterior import PosteriorOperator
from torchkernels.operators.solved import SolvedOperator
from torchkernels.testing import relative_error

JITTER = 1e-8
SIGMAS = 4.5


@contextlib.contextmanager
def matrix_free():
    """Iterates at any size, and fails on a posterior's matrix or a factor larger than that of a few tasks."""
    factor = SolvedOperator.jittered_factor

    def only_small(operator, *dtypes):
        assert operator.size(-1) <= 8
        return factor(operator, *dtypes)

    with gps.iterative(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(SolvedOperator, "jittered_factor", only_small)
        patch.setattr(PosteriorOperator, "to_dense", lambda _: pytest.fail("a dense posterior"))
        yield


def flaws(draws, covariance, jitter=JITTER):
    """What is wrong with centred draws (count, ..., n), in standard errors."""
    factor = torch.linalg.cholesky(covariance.double() + jitter * torch.eye(covariance.shape[-1]).double())
    white = torch.linalg.solve_triangular(factor, draws.double().movedim(0, -1), upper=False)
    count, first = white.shape[-1], white[..., :24, :].flatten(0, -2)
    moments = first @ first.mT / count - torch.eye(len(first))
    return {
        "mean": white.mean() * white.numel() ** 0.5,
        "variance": (white.square().mean() - 1) * (white.numel() / 2) ** 0.5,
        "neighbours": (white[..., 1:, :] * white[..., :-1, :]).mean() * white.numel() ** 0.5,
        "other draws": (white[..., 1:] * white[..., :-1]).mean() * white.numel() ** 0.5,
        # The first rows hold the coarse structure, and members of a batch meet here.
        "correlation": (moments.square().sum() * count / 2 - len(first) * (len(first) + 1) / 2)
        / (len(first) * (1 + 2 * len(first) / count)),
    }


def assert_law(draws, covariance, jitter=JITTER):
    found = flaws(draws, covariance, jitter)
    assert all(abs(value) < SIGMAS for value in found.values()), found
    assert flaws(draws * 1.1**0.5, covariance, jitter)["variance"] > SIGMAS


def subsets(x, size=250):
    """Scattered points, and those packed around one."""
    return torch.arange(size), (x - x[0]).norm(dim=-1).topk(size, largest=False).indices


def prior(kernel, x):
    return MultivariateNormal(torch.zeros_like(x[..., 0]), kernel(x))


def model(x, y, kernel, noise=1e-2, **options):
    gp = gps.ExactGP(x, y, kernel, **options).to(x.dtype)
    gp.likelihood.noise = noise
    return gp.eval()


def dense_posterior(gp, test_x):
    """By the textbook's formula, from the dense prior and noise."""
    (x,) = gp.train_inputs
    whole = gp.forward(torch.cat([x, test_x.expand(*x.shape[:-2], -1, -1)], -2)).lazy_covariance_matrix.to_dense()
    seen = gp.likelihood(gp.forward(x), x).lazy_covariance_matrix.to_dense()
    size = seen.shape[-1]
    return whole[..., size:, size:] - whole[..., size:, :size] @ torch.linalg.solve(seen, whole[..., :size, size:])


KERNELS = [
    (1, 0.5, 0.3),
    (1, 2.5, 0.1),
    (2, 1.5, 0.2),
    (2, math.inf, 0.1),
    (3, 2.5, 1.0),
    (6, math.inf, 0.8),
    (8, 2.5, 0.7),
    (20, math.inf, 2.0),
]


@pytest.mark.parametrize(("axes", "nu", "length"), KERNELS)
@torch.no_grad()
def test_priors_and_posteriors_have_their_law(axes, nu, length, device):
    kernel, test_x = tk.MaternKernel(nu, lengthscale=length).double(), torch.rand(900, axes).double()
    gp = model(*gps.data(300, axes), kernel, 2e-4)
    expected = [kernel(test_x).to_dense(), dense_posterior(gp, test_x)]
    gp, points = gp.to(device), test_x.to(device)
    with matrix_free():
        found = [(each.sample(torch.Size([64])) - each.mean).cpu() for each in (prior(kernel, points), gp(points))]
    for draws, covariance in zip(found, expected, strict=True):
        for index in (torch.arange(900), *subsets(test_x)):
            assert_law(draws[:, index], covariance[index][:, index])


@torch.no_grad()
def test_tight_clusters_and_repeats_take_few_iterations():
    clusters = (torch.rand(8, 1, 2) + 0.004 * torch.randn(8, 150, 2)).flatten(0, 1)
    x = torch.cat([torch.rand(900, 2), clusters, clusters[:1].expand(300, -1)]).double()
    kernel = tk.MaternKernel(1.5, lengthscale=0.1).double()
    # The budget leaves no room for wider neighbourhoods.
    with matrix_free(), settings.max_cg_iterations(20), tk.settings.memory_budget(2**23), warnings.catch_warnings():
        warnings.simplefilter("error", NumericalWarning)
        draws = prior(kernel, x).sample(torch.Size([16]))
    assert_law(draws[:, ::2], kernel(x[::2]).to_dense())


@torch.no_grad()
def test_a_priors_base_samples_meet_an_exact_root():
    x = torch.rand(600, 2).double()
    distribution = prior(tk.MaternKernel(1.5, lengthscale=0.3).double(), x)
    with matrix_free():
        root = distribution.sample(base_samples=torch.eye(600).double()).mT
    factor = torch.linalg.cholesky(distribution.covariance_matrix + JITTER * torch.eye(600).double())
    white = torch.linalg.solve_triangular(factor, root, upper=False)
    assert (torch.linalg.svdvals(white) - 1).abs().max() < 0.02


def plain(kernel):
    return lambda x, y: model(x, y, kernel())


def batched(x, y):
    shape = torch.Size([2])
    kernel = tk.MaternKernel(1.5, batch_shape=shape, lengthscale=torch.tensor([0.2, 0.6]).view(2, 1, 1))
    return model(x.expand(2, -1, -1), torch.stack([y, -y]), kernel, batch_shape=shape)


def tasks(kernel, rank=0):
    def make(x, y):
        likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(2, rank=rank)
        return gps.MultitaskGP(x, torch.stack([y, y.cos()], -1), kernel(), likelihood).double().eval()

    return make


class Independent(gps.ExactGP):
    def forward(self, x):
        return MultitaskMultivariateNormal.from_batch_mvn(super().forward(x))


def independent(x, y):
    kernel = tk.MaternKernel(batch_shape=[2], lengthscale=torch.tensor([0.2, 0.6]).view(2, 1, 1))
    likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(2)
    return Independent(x, torch.stack([y, -y], -1), kernel, likelihood, batch_shape=[2]).double().eval()


class Hadamard(gps.ExactGP):
    def forward(self, x):
        covariance = self.kernel(x).mul(self.index((x[..., :1] > 0.5).long()))
        return MultivariateNormal(self.mean(x), covariance)


def hadamard(x, y):
    gp = Hadamard(x, y, tk.MaternKernel(1.5))
    gp.index = gpytorch.kernels.IndexKernel(2)
    return gp.double().eval()


def fixed_noise(x, y):
    likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.logspace(-4, 0, len(x)))
    return gps.ExactGP(x, y, tk.MaternKernel(1.5), likelihood).double().eval()


MODELS = {
    "composite": plain(
        lambda: gpytorch.kernels.ScaleKernel(tk.PeriodicKernel() * tk.MaternKernel(1.5)) + tk.LinearKernel()
    ),
    "linear": plain(tk.LinearKernel),
    "deep": lambda x, y: model(x, y, tk.MaternKernel(1.5), features=torch.nn.Linear(2, 3)),
    "fixed noise": fixed_noise,
    "batch": batched,
    "tasks": tasks(lambda: tk.MultitaskKernel(tk.MaternKernel(1.5), 2)),
    "correlated noise": tasks(lambda: gpytorch.kernels.MultitaskKernel(tk.MaternKernel(1.5), 2), rank=1),
    "coregionalised": tasks(lambda: gpytorch.kernels.LCMKernel([tk.MaternKernel(1.5), tk.ExponentialKernel()], 2)),
    "independent": independent,
    "hadamard": hadamard,
}
WITHOUT_PATHS = {
    "stock part": plain(lambda: tk.MaternKernel(1.5) + gpytorch.kernels.RFFKernel(300, 2)),
    "gradients": tasks(lambda: tk.GradientKernel(tk.MaternKernel(active_dims=[0]), active_dims=[0])),
    "interpolated": plain(lambda: gpytorch.kernels.GridInterpolationKernel(tk.MaternKernel(1.5), 12, 2, [(0, 1)] * 2)),
}


@pytest.mark.filterwarnings("ignore:A not p.d.")
@pytest.mark.parametrize("name", [*MODELS, *WITHOUT_PATHS])
@torch.no_grad()
def test_models_need_no_change(name):
    make = (MODELS | WITHOUT_PATHS)[name]
    gp, test_x = make(*gps.data(120)), torch.rand(330, 2).double()
    with matrix_free():
        posterior = gp(test_x)
        draws = (posterior.sample(torch.Size([64])) - posterior.mean).view(64, *posterior.loc.shape)
    covariance = dense_posterior(gp, test_x)
    # A small variance gets less jitter.
    assert_law(draws, covariance, JITTER * (covariance.diagonal().mean() if name == "linear" else 1))


@torch.no_grad()
def test_repeated_points_noise_slices_and_scales():
    x, y = gps.data(200)
    gp = model(x, y, tk.MaternKernel(1.5, lengthscale=0.3))
    test_x = torch.cat([x, x[:150], x[:1].expand(50, -1)])
    covariance, identity = dense_posterior(gp, test_x), torch.eye(400).double()
    with matrix_free():
        posterior = gp(test_x)
        for distribution, expected, jitter in [
            (posterior, covariance, JITTER),
            (gp.likelihood(posterior), covariance + gp.likelihood.noise * identity, 0),
            (posterior[30:330], covariance[30:330, 30:330], JITTER),
            (posterior * 3, 9 * covariance, 9 * JITTER),
            (posterior + posterior, 2 * covariance, JITTER),
            (posterior.expand(torch.Size([2])), covariance.expand(2, -1, -1), JITTER),
        ]:
            assert_law(distribution.sample(torch.Size([64])) - distribution.mean, expected, jitter)


@torch.no_grad()
def test_members_of_a_batch_and_missing_targets():
    (x, y), test_x = gps.data(150), torch.rand(300, 2).double()
    gp, kept = batched(x, y.where(x[:, 0] > 0.3, math.nan)), x[:, 0] > 0.3
    expected = dense_posterior(batched(x[kept], y[kept]), test_x)
    with matrix_free(), settings.observation_nan_policy("mask"):
        posterior = gp(test_x)
        swapped = MultitaskMultivariateNormal.from_independent_mvns([posterior[1], posterior[0]])
        assert_law((swapped.sample(torch.Size([64])) - swapped.mean).mT, expected.flip(0))
        assert relative_error(posterior[1].variance, expected[1].diagonal()) < 1e-2


@torch.no_grad()
def test_a_variational_posterior():
    x = torch.rand(700, 2).double()
    gp = gps.VariationalGP(x[:300] + 0.01, tk.MaternKernel(1.5, lengthscale=0.2), None).double().eval()
    gp(x[:2])
    gp.variational_strategy._variational_distribution.chol_variational_covar.mul_(0.1)
    posterior = gp(x)
    with matrix_free():
        draws = posterior.sample(torch.Size([32])) - posterior.mean
    assert_law(draws, posterior.covariance_matrix, 0)


@pytest.mark.parametrize("length", [0.02, 0.5])
@torch.no_grad()
def test_float32_models_get_the_same_law(length):
    (x, y), test_x = gps.data(300, dtype=torch.float32), torch.rand(600, 2)
    gp = model(x, y, tk.MaternKernel(1.5, lengthscale=length))
    with matrix_free():
        posterior = gp(test_x)
        draws = posterior.sample(torch.Size([32])) - posterior.mean
    assert draws.dtype == torch.float32
    assert_law(draws, dense_posterior(gp.double(), test_x.double()))


@torch.no_grad()
def test_seeds_and_base_samples_repeat_a_draw():
    gp, test_x = model(*gps.data(300), tk.MaternKernel(lengthscale=0.3)), torch.rand(400, 2).double()
    base = torch.randn(2, 3, 400).double()
    with matrix_free():
        first, second = (gp(test_x).sample(base_samples=base) for _ in range(2))
        assert first.shape == (2, 3, 400) and torch.equal(first, second)
        posterior = gp(test_x)
        assert torch.allclose(first + posterior.sample(base_samples=-base), 2 * posterior.mean)
        assert torch.equal(posterior.sample(base_samples=0 * base[0, 0]), posterior.mean)
        seeded = [(torch.manual_seed(seed), posterior.sample())[1] for seed in (1, 1, 2)]
        assert torch.equal(*seeded[:2]) and not torch.equal(*seeded[1:])
        assert posterior.lazy_covariance_matrix.zero_mean_mvn_samples(3).shape == (3, 400)
        with pytest.raises(RuntimeError, match="base_samples must end"):
            posterior.sample(base_samples=base[..., 1:])


def test_gradients_have_the_mean_of_the_laws():
    gp = model(*gps.data(40), tk.ScaleKernel(tk.MaternKernel(2.5, lengthscale=0.25)), 0.05)
    test_x = torch.rand(300, 2).double().requires_grad_()
    weights, wanted = torch.rand(300).double(), [test_x, gp.likelihood.raw_noise, *gp.kernel.parameters()]
    expected = torch.autograd.grad(weights @ dense_posterior(gp, test_x).square().sqrt().diagonal(), wanted)
    with matrix_free(), settings.detach_test_caches(False):
        posterior = gp(test_x)
        draws = posterior.rsample(torch.Size([1500])) - posterior.mean
        found = torch.autograd.grad(weights @ draws.square().mean(0), wanted)
    errors = list(map(relative_error, found, expected))
    assert max(errors) < 0.1, errors


def test_a_second_derivative_raises():
    kernel = tk.MaternKernel().double()
    with matrix_free(), pytest.raises(RuntimeError, match="no second derivative"):
        draw = prior(kernel, torch.rand(300, 2).double()).rsample()
        torch.autograd.grad(draw.square().sum(), kernel.raw_lengthscale, create_graph=True)


@torch.no_grad()
def test_jitter_follows_the_variance_and_failures_raise():
    x = torch.rand(700, 2).double()

    def scaled(variance):
        return prior(tk.ScaleKernel(tk.RBFKernel(lengthscale=0.3), outputscale=variance).double(), x)

    with matrix_free():
        assert_law(scaled(1e-6).sample(torch.Size([32])), scaled(1e-6).covariance_matrix, 1e-6 * JITTER)
        with pytest.warns(NumericalWarning, match="added jitter of 1.0e-0[67]"):
            scaled(1e6).sample()
        with pytest.raises(SolverError, match="standardise the targets"):
            scaled(1e12).sample()
        with settings.max_cg_iterations(2), pytest.raises(SolverError, match="did not converge"):
            prior(tk.RBFKernel().double(), torch.rand(700, 6).double()).sample()
        with settings.cholesky_jitter(double_value=0.0), pytest.warns(NumericalWarning, match="added jitter"):
            assert prior(tk.RBFKernel(), x.float()).sample().isfinite().all()
        with pytest.raises(IndefiniteKernelError):
            prior(tk.SigmoidKernel().double(), x).sample()
        with pytest.raises(ValueError, match="NaN"):
            prior(tk.RBFKernel().double(), x.index_fill(0, torch.tensor(5), math.nan)).sample()


@torch.no_grad()
def test_a_model_that_cuts_its_own_blocks_gets_a_factor():
    class Halved(gps.ExactGP):
        def _get_test_prior_mean_and_covariances(self, *args, **kwargs):
            mean, test, cross, *rest = super()._get_test_prior_mean_and_covariances(*args, **kwargs)
            return mean, test / 4, cross / 2, *rest

    gp = Halved(*gps.data(50), tk.MaternKernel(0.5)).double().eval()
    with gps.iterative():
        posterior = gp(torch.rand(200, 2).double())
        assert_law(posterior.sample(torch.Size([64])) - posterior.mean, posterior.covariance_matrix, 0)


@torch.no_grad()
def test_by_default_many_draws_take_a_factor_and_many_points_none(monkeypatch):
    x, y = gps.data(100, dtype=torch.float32)
    test_x, gp = torch.rand(900, 2), model(x, y, tk.MaternKernel(lengthscale=0.05))
    posterior = gp(test_x)
    root = (posterior.rsample(base_samples=torch.eye(900)) - posterior.mean).mT
    assert relative_error(posterior.sample(torch.Size([3000])).var(0), posterior.variance) < 0.05
    monkeypatch.setattr(PosteriorOperator, "to_dense", lambda _: pytest.fail("a dense posterior"))
    assert gp(torch.rand(4000, 2)).sample().isfinite().all()
    assert relative_error(root @ root.mT, dense_posterior(gp.double(), test_x.double())) < 1e-4
