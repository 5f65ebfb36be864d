"""Variances at many points, leave-one-out and the sparse factor behind them, against float64 Cholesky."""

import gps
import gpytorch
import pytest
import torch

import torchkernels as tk
from torchkernels.solvers import maps, surroundings
from torchkernels.solvers.iterative import Iterative
from torchkernels.solvers.preconditioner import neighbourhoods, whitening
from torchkernels.solvers.predicting import Predicting
from torchkernels.testing import relative_error


@pytest.fixture
def served(monkeypatch):
    """Forces maps whatever they cost, and gains the share of the columns that each one served."""
    shares, original = [], maps.explained_nearby

    def counted(*arguments):
        found = original(*arguments)
        shares.append(found.isfinite().double().mean())
        return found

    monkeypatch.setattr(maps, "explained_nearby", counted)
    monkeypatch.setattr(Predicting, "_quickest_seconds", lambda *_: torch.inf)
    monkeypatch.setattr("torchkernels.prediction.strategy._SHARED_BLOCK_ENTRIES", 0)
    return shares


def points(n, d=2):
    x = torch.rand(n, d)
    return x[(x - 0.5).norm(dim=1) > 0.15]


def model(k, x, make, noise, batch_shape=()):
    y = (9 * x).sin().sum(1) + noise**0.5 * (777 * x[:, 0]).cos()
    gp = gps.ExactGP(x, y.expand(*batch_shape, -1), make(k), batch_shape=batch_shape).to(x)
    gp.likelihood.noise = noise * (1 + torch.arange(max(batch_shape, default=1)).view(*batch_shape, 1))
    return gp


def matern(nu, lengthscale):
    return lambda k: k.MaternKernel(nu).initialize(lengthscale=lengthscale)


CASES = {
    "rough": (2, matern(0.5, 0.2), 2e-4),
    "noisy": (2, matern(2.5, 0.1), 0.3),
    "a series": (1, matern(1.5, 0.01), 0.01),
    "a cube": (3, matern(1.5, 0.1), 0.05),
    "a trend": (2, lambda k: matern(1.5, 0.05)(k) + k.LinearKernel(), 0.01),
}


def check_variances(x, cells, make, noise, **options):
    with gps.cholesky():
        _, expected = gps.predict(model(gpytorch.kernels, x.double(), make, noise, **options), cells.double())
    with gps.iterative():
        errors = (gps.predict(model(tk, x, make, noise, **options), cells)[1] / expected - 1).abs()
    assert errors.median() < 0.005 and errors.max() < 0.03


@pytest.mark.parametrize("name", CASES)
def test_variances(name, served, device, monkeypatch):
    monkeypatch.setattr(maps, "DESIGNS", surroundings.DESIGNS[:2])
    d, make, noise = CASES[name]
    x = points(1700, d).to(device)
    # Among the data, in a hole in it, on top of observations, and far outside.
    check_variances(x, torch.cat([torch.rand(500, d).to(x), x[:5], x[:5] + 50]), make, noise)
    assert served[0] > 0.8


@pytest.mark.parametrize(
    ("tiles", "lengthscale"), [((8, 30, 40), 0.25), ((1, 0, 0), 1.0)], ids=["averages", "the whole"]
)
def test_larger_bases_serve_where_near_observations_do_not(tiles, lengthscale, served, monkeypatch):
    designs = [surroundings.Design(32, (4, 0, 0))] * (1 if tiles[1] else 2) + [surroundings.Design(32, tiles)] * 2
    monkeypatch.setattr(maps, "DESIGNS", designs[:1])
    case = torch.rand(1500, 2), torch.rand(300, 2), matern(2.5, lengthscale), 1.0
    check_variances(*case)
    monkeypatch.setattr(maps, "DESIGNS", designs)
    check_variances(*case)
    assert served[0] < 0.2 and served[1] > 0.8


def test_a_batch(served):
    check_variances(points(900), torch.rand(200, 2), matern(0.5, 0.1), 0.01, batch_shape=(2,))
    assert len(served) == 2 and min(served) > 0.8


def left_out(gp, chosen):
    """By removing each observation in turn."""
    with torch.no_grad():
        prior = gp.double().train().likelihood(gp(*gp.train_inputs))
        matrix, residuals = prior.covariance_matrix, gp.train_targets.flatten(-len(prior.event_shape)) - prior.loc
    found = []
    for index in chosen:
        rest = (torch.arange(matrix.shape[-1]) != index) & ~residuals.isnan().reshape(-1, matrix.shape[-1]).any(0)
        weights = torch.linalg.solve(matrix[..., rest, :][..., rest], matrix[..., rest, index : index + 1]).squeeze(-1)
        variance = matrix[..., index, index] - (weights * matrix[..., rest, index]).sum(-1)
        found.append(torch.stack([prior.loc[..., index] + (weights * residuals[..., rest]).sum(-1), variance]))
    return torch.stack(found, -1)


def check_left_out(gp, chosen, event_dims=1):
    mean, variance = (part.flatten(-event_dims)[..., chosen] for part in tk.leave_one_out(gp))
    expected = left_out(gp, chosen)
    assert relative_error(mean, expected[0]) < 1e-3 and (variance / expected[1] - 1).abs().max() < 0.01


@pytest.mark.parametrize("name", ["rough", "noisy", "a series"])
def test_leave_one_out_on_spatial_data(name, served):
    d, make, noise = CASES[name]
    with gps.iterative():
        check_left_out(model(tk, points(900, d), make, noise), range(0, 600, 50))
    assert served[0] > 0.8


@pytest.mark.parametrize("solver", [gps.cholesky, gps.iterative])
@pytest.mark.parametrize("kind", ["scattered", "batch", "tasks", "low rank"])
def test_leave_one_out_of_any_model(kind, solver):
    x, y = gps.data(120, 6, torch.float32)
    tasks = gpytorch.likelihoods.MultitaskGaussianLikelihood(2)
    gp = {
        "scattered": lambda: gps.ExactGP(x, y, tk.RBFKernel()),
        "batch": lambda: model(tk, x, matern(1.5, 0.5), 0.1, (2,)),
        "tasks": lambda: gps.MultitaskGP(x, torch.stack([y, -y], 1), tk.MultitaskKernel(tk.RBFKernel(), 2), tasks),
        "low rank": lambda: gps.ExactGP(x, y, tk.LinearKernel()),
    }[kind]().eval()
    with solver():
        assert tk.leave_one_out(gp).variance.shape == gp.train_targets.shape and not gp.training
        check_left_out(gp, [0, 17, 119], 1 + (kind == "tasks"))


def test_missing_targets(served):
    x, cells = points(900), torch.rand(200, 2)
    gp, whole = (model(tk, part, matern(0.5, 0.1), 0.01) for part in (x, x[100:]))
    gp.train_targets[:100] = torch.nan
    with gps.iterative(), gpytorch.settings.observation_nan_policy("mask"):
        variance = gps.predict(gp, cells)[1]
        assert tk.leave_one_out(gp).mean[:100].isnan().all()
        check_left_out(gp, [100, 333])
    assert (variance / gps.predict(whole, cells)[1] - 1).abs().max() < 0.03 and min(served) > 0.8


@pytest.mark.parametrize("size", [49, 777])
@pytest.mark.parametrize("d", [1, 2, 3])
def test_the_grouped_factor_is_a_triangular_whitening(size, d, device):
    x = torch.rand(size, d, dtype=torch.float64, device=device)
    x[5:9] = x[4]
    covariance, noise = (
        tk.MaternKernel(0.5, lengthscale=0.2).to(x)(x).evaluate_kernel().detach(),
        x.new_full([size], 0.01),
    )
    groups = neighbourhoods.find_neighbours(x, neighbourhoods.SPATIAL, torch.Generator(device)).groups
    factor = whitening.vecchia(covariance, x.new_empty(0, size), noise, groups, neighbourhoods.SPATIAL)
    identity = torch.eye(size).to(x)
    matrix = factor.apply(identity)
    whitened = matrix @ (covariance.to_dense() + noise.diag()) @ matrix.mT
    assert relative_error(factor.apply_transposed(identity), matrix.mT) < 1e-12
    assert abs(matrix.slogdet().logabsdet - factor.diagonal.log().sum()) < 1e-8
    assert relative_error(whitened.diagonal(), identity.diagonal()) < 1e-9 and relative_error(whitened, identity) < 0.1


def test_lone_points_between_tight_clusters_get_neighbours():
    x = torch.rand(12, 2)[torch.randint(12, (5000,))] + torch.randn(5000, 2) * 10 ** (-1 - 2 * torch.rand(5000, 1))
    solver = Iterative(
        tk.MaternKernel(1.5, lengthscale=0.05)(x).evaluate_kernel().detach(), torch.full([5000], 1e-3), torch.inf
    )
    with tk.settings.memory_budget(0):
        assert len(solver._iterate(solver.preconditioner.sample(4), lambda energy: 1e-4 * energy, torch.inf).steps) < 25
