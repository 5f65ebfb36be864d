"""`fit`, against L-BFGS on a float64 Cholesky factor and against autograd's Hessian."""

import copy
import io

import gps
import gpytorch
import processes
import pytest
import torch
from benchmarking.fit_problems import KINDS, dense_standard_errors, lbfgs, problem
from gpytorch import constraints, likelihoods

import torchkernels as tk
from torchkernels.fitting import information, scoring, search
from torchkernels.fitting.coordinates import Coordinates
from torchkernels.fitting.objective import Objective
from torchkernels.testing import relative_error

pytestmark = pytest.mark.filterwarnings("error::torchkernels.ConvergenceWarning")


def scaled(d=2, **batch):
    return tk.ScaleKernel(tk.MaternKernel(ard_num_dims=d, **batch), **batch)


def exact_loss(gp):
    with gps.cholesky():
        return gps.loss(copy.deepcopy(gp).double()).item()


def check(gp, most=25):
    """Fits `gp`, to a point from which L-BFGS finds nothing better."""
    result = tk.fit(gp)
    loss, members = exact_loss(gp), gps.loss(gp).numel()
    assert result.converged and result.evaluations <= most and abs(result.loss - loss) < 0.005 * members
    with gps.cholesky():
        assert loss < lbfgs(copy.deepcopy(gp).double()) + 0.002
    return result


@pytest.mark.parametrize("kind", KINDS)
def test_problems_of_many_kinds(kind):
    gp = problem(kind, 80, seed=7)
    result = tk.fit(gp)
    assert result.converged and result.loss == pytest.approx(exact_loss(gp), abs=1e-7)
    assert result.loss < lbfgs(problem(kind, 80, seed=7)) + 0.002


def tasks(x, y):
    targets = torch.stack([y, 2 * y + x[:, 0]], -1) + 0.1 * torch.randn(len(x), 2).to(x)
    return gps.MultitaskGP(
        x, targets, tk.MultitaskKernel(tk.RBFKernel(), 2), likelihoods.MultitaskGaussianLikelihood(2)
    )


def noise_within(constraint):
    return lambda x, y: gps.ExactGP(x, y, scaled(), likelihoods.GaussianLikelihood(noise_constraint=constraint))


def linear_mean(x, y):
    gp = gps.ExactGP(x, y + 300 * x[:, 0] - 1000, scaled())
    gp.mean = gpytorch.means.LinearMean(2)
    return gp


def batch(x, y, **own):
    return gps.ExactGP(x, torch.stack([y, (9 * x[:, 0]).cos() + y / 9, 5 * y]), scaled(**own), batch_shape=(3,))


MODELS = {
    "tasks": tasks,
    "a batch": lambda x, y: batch(x, y, batch_shape=torch.Size([3])),
    "a batch with one kernel": batch,
    "linear mean": linear_mean,
    "low rank": lambda x, y: gps.ExactGP(x, y + 4 * x[:, 0], tk.LinearKernel(offset=1.0)),
    "a stock part": lambda x, y: gps.ExactGP(
        x, y, gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel()) * tk.RQKernel()
    ),
    "a small network": lambda x, y: gps.ExactGP(x, y, tk.ScaleKernel(tk.RBFKernel()), features=torch.nn.Linear(2, 2)),
    "a matrix": lambda x, y: gps.ExactGP(x, y, tk.ScaleKernel(tk.MahalanobisKernel(2))),
    "a closed end": lambda x, y: gps.ExactGP(x, y, tk.ScaleKernel(tk.GammaExponentialKernel())),
    "fixed noise": lambda x, y: gps.ExactGP(
        x, y, scaled(), likelihoods.FixedNoiseGaussianLikelihood(0.01 + x[:, 0] / 9)
    ),
    "an interval": noise_within(constraints.Interval(0.05, 2.0)),
}


@pytest.mark.parametrize("name", MODELS)
def test_models(name, device):
    check(MODELS[name](*gps.data(70, device=device)).to(device, torch.float64), most=45)


@pytest.mark.parametrize("name", ["tasks", "a batch"])
def test_models_on_the_iterative_path_in_float32(name, device):
    with gps.iterative():
        check(MODELS[name](*gps.data(220, dtype=torch.float32, device=device)).to(device), most=45)


@pytest.mark.parametrize("d", [2, 5])
def test_a_large_fit_starts_on_a_subset(d, monkeypatch):
    monkeypatch.setattr(
        "torchkernels.solvers.costs._own", lambda _: tk.solvers.costs._TWO_CORES._replace(direct_size=200)
    )
    gp = gps.ExactGP(*gps.data(500, d, torch.float32), scaled(d))
    with gps.iterative():
        check(gp, most=7)
        assert tk.fit(gp).loss < exact_loss(gp) + 0.005


@pytest.mark.parametrize("policy", ["mask", "fill"])
def test_missing_targets(policy):
    x, y = gps.data(90)
    whole = gps.ExactGP(x[20:], y[20:], scaled()).double()
    gaps = gps.ExactGP(x, y.index_fill(0, torch.arange(20), torch.nan), scaled()).double()
    with gpytorch.settings.observation_nan_policy(policy):
        assert tk.fit(gaps).loss * 90 == pytest.approx(tk.fit(whole).loss * 70, abs=0.05)


def test_a_bound_without_a_transform_is_kept_and_left():
    bound = constraints.GreaterThan(0.05, transform=None, initial_value=0.5)
    gp = noise_within(bound)(*gps.data(70)).double()
    assert tk.fit(gp).standard_errors["likelihood.noise_covar.raw_noise"].isnan()
    assert 0.05 <= gp.likelihood.noise < 0.0501
    gp.set_train_data(targets=gp.train_targets + torch.randn(70))
    tk.fit(gp)
    assert gp.likelihood.noise > 0.5


def test_parameters_that_need_no_gradient_stay_and_so_do_modes_and_gradients():
    gp = gps.ExactGP(*gps.data(70), scaled()).double().eval()
    gp.kernel.raw_outputscale.requires_grad_(False)
    with torch.no_grad():
        result = tk.fit(gp)
    assert gp.kernel.raw_outputscale == 0 and "kernel.raw_outputscale" not in result.standard_errors
    assert not gp.training and all(parameter.grad is None for parameter in gp.parameters())


def test_members_that_share_a_parameter_of_their_own_shape_are_fitted_together():
    class Rolled(gps.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean(x).roll(1, 0), self.kernel(x))

    x, y = gps.data(50)
    check(Rolled(x, torch.stack([y, y + 5]), scaled(batch_shape=torch.Size([2])), batch_shape=(2,)).double())


@pytest.mark.parametrize("dropout", [0.0, 0.05])
def test_a_deep_kernel(dropout):
    x = torch.rand(200, 6)
    y = (x[:, 0] + x[:, 1] > 1) + 0.1 * torch.randn(200)
    layers = torch.nn.Linear(6, 20), torch.nn.Tanh(), torch.nn.Dropout(dropout), torch.nn.Linear(20, 1)
    noise = likelihoods.GaussianLikelihood(noise_constraint=constraints.GreaterThan(0.01))
    deep = gps.ExactGP(x, y, tk.ScaleKernel(tk.RBFKernel()), noise, torch.nn.Sequential(*layers))
    result = tk.fit(deep)
    assert result.loss < tk.fit(gps.ExactGP(x, y, scaled(6))).loss - 0.1
    assert dropout or result.standard_errors["kernel.raw_outputscale"] > 0


def test_a_network_predicts_by_the_range_of_its_best_features(monkeypatch):
    monkeypatch.setattr(scoring, "MAX_STEPS", 1)
    monkeypatch.setattr(scoring, "_RADIUS", 50)  # So the last trial fails.
    x, y = gps.data(70)
    network = torch.nn.Sequential(torch.nn.Linear(2, 2), gpytorch.utils.grid.ScaleToBounds(-1.0, 1.0))
    gp, losses = gps.ExactGP(x, y, scaled(), features=network).double(), []
    with pytest.warns(tk.ConvergenceWarning):
        assert tk.fit(gp, losses.append).evaluations > len(losses)
    assert relative_error(network.eval()(x), network.train()(x)) < 1e-12


def test_leaving_one_out_of_a_network_drops_no_units_and_changes_no_statistics():
    x, y = gps.data(30)
    network = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.2))
    gp = gps.ExactGP(x, y, tk.RBFKernel(), features=network).double()
    before, found = copy.deepcopy(gp.state_dict()), tk.leave_one_out(gp)
    torch.testing.assert_close(gp.state_dict(), before, rtol=0, atol=0)
    assert network[2].training
    gp.set_train_data(x[1:], y[1:], strict=False)
    assert found.mean[0].item() == pytest.approx(gps.predict(gp, x[:1])[0].item())


def test_inducing_points():
    x, y = gps.data(200)
    likelihood = likelihoods.GaussianLikelihood()
    sparse = gps.ExactGP(x, y, gpytorch.kernels.InducingPointKernel(scaled(), x[:40].clone(), likelihood), likelihood)
    exact = tk.fit(gps.ExactGP(x, y, scaled()).double()).loss
    assert exact < tk.fit(sparse.double()).loss < exact + 0.1


@pytest.mark.parametrize("solver", [gps.cholesky, gps.iterative])
@pytest.mark.parametrize("kind", ["Matérn", "priors"])
def test_standard_errors(kind, solver):
    gp = problem(kind, 200, seed=1)
    with solver():
        result = tk.fit(gp.float())
        fitted = copy.deepcopy(gp).double()
        gp.kernel.outputscale = 77.0
        found = result.standard_errors
    assert gp.kernel.outputscale.item() == pytest.approx(77)
    for name, expected in dense_standard_errors(fitted).items():
        assert (found[name] / expected - 1).abs().max() < 0.2


def test_standard_errors_of_a_matrix_are_those_of_its_entries():
    x, y = gps.data(150, 1)
    matrix, scalar = (gps.ExactGP(x, y, kernel).double() for kernel in (tk.MahalanobisKernel(1), tk.RBFKernel()))
    of_square = next(errors for name, errors in tk.fit(matrix).standard_errors.items() if name.startswith("kernel"))
    of_length = tk.fit(scalar).standard_errors["kernel.raw_lengthscale"]
    assert of_square.item() == pytest.approx((2 * scalar.kernel.lengthscale * of_length).item(), rel=0.05)


def test_standard_errors_under_a_transform_that_lacks_its_inverse():
    data = gps.data(70)
    plain, odd = (
        tk.fit(gps.ExactGP(*data, tk.RBFKernel(lengthscale_constraint=rule)).double()).standard_errors
        for rule in (constraints.Positive(), constraints.Positive(transform=torch.exp))
    )
    torch.testing.assert_close(odd, plain, rtol=0.05, atol=0)


def test_standard_errors_of_other_data_are_refused():
    gp = problem("Matérn", 50, seed=1)
    result = tk.fit(gp)
    gp.train_targets *= 2
    with pytest.raises(RuntimeError, match="before changing the model"):
        _ = result.standard_errors


@pytest.mark.parametrize("backend", ["auto", "numba"])
def test_the_fused_curvature_equals_that_from_differences(backend, monkeypatch):
    gp = problem("rational quadratic", 90, seed=0)
    objective, coordinates = Objective(gp), Coordinates(gp)
    with tk.settings.backend(backend):
        at = objective(coordinates, coordinates.start)
        fused = information._by_autograd(at.problem, at.solution, coordinates, at.raw_slopes)
    monkeypatch.setattr(information, "_DIFFERENCE", 1e-7)
    assert max(map(relative_error, fused, information._by_differences(objective, coordinates, at))) < 1e-4


def test_an_interrupt_leaves_the_best_parameters(monkeypatch):
    gp, seen, evaluate = problem("Matérn", 60, seed=0), [], Objective.losses

    def interrupted(objective):
        if len(seen) == 3:
            raise KeyboardInterrupt
        return evaluate(objective)

    monkeypatch.setattr(Objective, "losses", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tk.fit(gp, lambda loss: seen.append((loss, exact_loss(gp))))
    assert seen[0][0] > seen[-1][0] == pytest.approx(seen[-1][1]) == exact_loss(gp)


def test_a_fit_that_stops_short_says_why(monkeypatch):
    monkeypatch.setattr(scoring, "MAX_STEPS", 1)
    with pytest.warns(tk.ConvergenceWarning, match="still falling"):
        assert not tk.fit(problem("Matérn", 60, seed=0)).converged


@pytest.mark.parametrize("validates", [True, False])
def test_a_wall_is_named(validates, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", validates)
    gp = gps.ExactGP(*gps.data(70), tk.RBFKernel(lengthscale_prior=gpytorch.priors.UniformPrior(0.6, 1.0))).double()
    with pytest.warns(tk.ConvergenceWarning, match="support"):
        tk.fit(gp)
    assert 0.6 <= gp.kernel.lengthscale < 0.61


def test_progress_shows_only_on_a_terminal(monkeypatch):
    monkeypatch.setattr(search, "_QUIET_SECONDS", 0)
    for terminal in (False, True):
        stream = io.StringIO()
        stream.isatty = lambda terminal=terminal: terminal
        monkeypatch.setattr("sys.stderr", stream)
        tk.fit(problem("Matérn", 60, seed=0))
        assert ("Fitting 60 points" in stream.getvalue()) == terminal


def test_bad_models_say_why_and_keep_their_parameters():
    x, y = gps.data(30)
    with pytest.raises(TypeError, match="ExactGP"):
        tk.fit(gps.VariationalGP(x, scaled(), None))
    with pytest.raises(ValueError, match="no training data"):
        tk.fit(gps.ExactGP(None, None, scaled()))
    gp = gps.ExactGP(x, y * torch.nan, scaled()).double()
    before = copy.deepcopy(gp.state_dict())
    with pytest.raises(ValueError, match="observation_nan_policy"):
        tk.fit(gp)
    torch.testing.assert_close(gp.state_dict(), before, rtol=0, atol=0)


def test_botorchs_models():
    code = """
import copy, gps, gpytorch, torch, torchkernels as tk
from botorch.fit import fit_gpytorch_mll
from botorch.models import MultiTaskGP, SingleTaskGP
from botorch.models.transforms import Normalize

torch.manual_seed(0)
x, y = gps.data(60)
def kernel(**batch):
    return tk.MaternKernel(ard_num_dims=2, lengthscale_prior=gpytorch.priors.LogNormalPrior(0.0, 1.0), **batch)
for gp in (
    SingleTaskGP(9 * x, y[:, None], covar_module=kernel(), input_transform=Normalize(2)),
    SingleTaskGP(x, torch.stack([y, y.square()], 1), covar_module=kernel(batch_shape=torch.Size([2]))),
    MultiTaskGP(torch.cat([x, torch.arange(60)[:, None] % 2], 1), y[:, None], -1, covar_module=kernel()),
):
    twin, result = copy.deepcopy(gp), tk.fit(gp)
    mll = fit_gpytorch_mll(gpytorch.mlls.ExactMarginalLogLikelihood(twin.likelihood, twin)).train()
    theirs = -mll(twin(*twin.train_inputs), twin.train_targets, *twin.train_inputs).sum()
    assert result.converged and result.loss < theirs + 0.002, (result, theirs)
    assert gp.posterior(x[:3]).mean.isfinite().all()
"""
    processes.run(code)
