"""The code of each guide gives a right result, and draws the pictures that its page shows."""

import re
import runpy

import guide
import matplotlib.pyplot as plt
import numpy as np
import processes
import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern


def pictures(name):
    return set(re.findall(r"\(\.\./images/(.*?)\)", guide.GUIDES[name].read_text()))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a guide, and returns its variables."""

    def run(name):
        variables = guide.run(guide.GUIDES[name])
        assert {path.name for path in tmp_path.iterdir()} == pictures(name)
        return variables

    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield run
    plt.close("all")


def scikit_learns(model, points):
    """The posterior's mean and deviation, by a dense float64 factor, for a scaled Matérn kernel and a constant mean."""
    kernel, constant = model.kernel.base_kernel, model.mean.constant.item()
    matern = model.kernel.outputscale.item() * Matern(kernel.lengthscale.flatten().tolist(), nu=float(kernel.nu))
    reference = GaussianProcessRegressor(matern, alpha=model.likelihood.noise.item(), optimizer=None)
    reference.fit(model.train_inputs[0].double().numpy(), model.train_targets.double().numpy() - constant)
    mean, deviation = reference.predict(points.double().numpy(), return_std=True)
    return mean + constant, deviation


def rms(errors):
    return errors.square().mean().sqrt()


def coverage(errors, deviation):
    return (errors.abs() < 1.96 * deviation).float().mean()


def test_regression(run):
    found = run("regression")
    mean, deviation = scikit_learns(found["model"], found["x"][found["test"]])
    np.testing.assert_allclose(found["predicted"].mean, mean, atol=1e-3)
    np.testing.assert_allclose(found["predicted"].variance, deviation**2 + found["model"].likelihood.noise.item(), 0.01)
    assert rms(found["errors"]) < 1.1  # The noise alone is 1.
    assert 0.92 < coverage(found["errors"], found["deviation"]) < 0.98
    assert found["lengthscales"][5:].min() > 5 * found["lengthscales"][:5].max()


def test_kriging(run):
    found = run("kriging")
    some = slice(None, None, 97)
    mean, deviation = scikit_learns(found["terrain"], found["cells"][some])
    np.testing.assert_allclose(found["mean"][some], mean, atol=0.1)
    np.testing.assert_allclose(found["deviation"][some], deviation, rtol=0.025)
    assert rms(found["mean"] - found["heights"]) < 20
    assert 0.9 < found["scores"].std() < 1.1

    true_slope, slopes = found["slope"](found["heights"]), found["slopes"]
    assert (slopes.mean() - true_slope).abs() < 3 * slopes.std() < true_slope - found["slope"](found["mean"])
    assert 0.9 < rms((found["simulations"] - found["mean"]) / found["deviation"]) < 1.1

    assert abs(found["trend"].mean.weights.item() + 6.5) < 3 * found["rate_error"] < 1
    assert rms(found["kriged"] - found["temperature"]) < 0.1  # Less than a station's noise.
    assert rms(found["errors"]["on the sphere"]) < 0.35 < rms(found["errors"]["on the flat map"])


def test_time_series(run):
    found = run("time-series")
    assert rms(found["errors"]) < 2
    assert coverage(found["errors"], found["forecast"].stddev) > 0.85
    parts = sum(found[part] for part in ("trend", "season", "swings", "weather"))
    torch.testing.assert_close(parts[~found["known"]], found["forecast"].mean, atol=1e-3, rtol=0)
    assert 5 < found["season"].max() - found["season"].min() < 8  # The record swings by about 6 ppm in a year.


def test_deep_kernels(run):
    found = run("deep-kernels")
    assert rms(found["errors"]) < 1.2
    assert coverage(found["errors"], found["deviation"]) > 0.88


def test_batches(run):
    found = run("batches")
    for order, matrix, sums in zip(found["orders"].tolist(), found["matrices"], found["row_sums"], strict=True):
        expected = Matern(0.05, nu=order)(found["x"][:, None].cpu().double().numpy(), [[0.0]])[1:, 0]
        np.testing.assert_allclose(matrix[1:, 0].cpu(), expected, atol=1e-5)
        np.testing.assert_allclose(sums[0].cpu(), 1 + expected.sum(), rtol=1e-5)
    errors = found["order_errors"].cpu()
    assert ((found["fitted"].cpu() - found["orders"]).abs() < 3 * errors).all()
    assert (errors < found["orders"] / 3).all()


def test_bayesian_optimisation(tmp_path):
    # In a process of its own, since importing BoTorch changes GPyTorch's settings.
    printed = processes.finish(processes.start(guide.__file__, "bayesian-optimisation", cwd=tmp_path))
    improvement, thompson = map(float, re.findall(r"best of \d+: (\S+)", printed))
    assert 0.397 < improvement < 0.7
    assert 0.397 < thompson < 0.7
    assert {path.name for path in tmp_path.iterdir()} == pictures("bayesian-optimisation")


@pytest.mark.parametrize("name", guide.GUIDES)
def test_each_guide_is_tested(name):
    assert f"test_{name.replace('-', '_')}" in globals()


@pytest.mark.parametrize("script", ["batched_covariances", "bayesian_optimisation", "co2_forecast", "deep_kernel"])
def test_a_guides_script_runs_the_page_that_draws_its_picture(script, monkeypatch):
    pages = []
    monkeypatch.setattr(guide, "run", pages.append)
    runpy.run_path(processes.ROOT / f"scripts/examples/{script}.py")
    assert [pictures(page.stem) for page in pages] == [{f"{script}.png"}]
