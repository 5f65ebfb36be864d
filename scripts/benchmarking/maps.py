"""Times a fit and a map with variances. From scripts/: python -m benchmarking.maps {satellite,million}"""

import argparse
import resource
import time
from pathlib import Path

import gpytorch
import pandas as pd
import torch
from torch import Tensor

import torchkernels as tk
from torchkernels.solvers.accuracy import Goal

from .fit_problems import Model

CHECKED = 200


def ours(model: Model, cells: Tensor, truth: Tensor, checked: int) -> None:
    start = time.perf_counter()
    result = tk.fit(model)
    fitted = time.perf_counter()
    print(
        f"torchkernels: fit {fitted - start:.1f} s, {result.evaluations} evaluations, loss {result.loss:.4f}",
        flush=True,
    )
    print(model.kernel, f"noise {model.likelihood.noise.item():.3g}")
    with torch.no_grad():
        posterior = model.eval()(cells)
        mean, variance = posterior.mean, posterior.variance
        seconds, peak = time.perf_counter() - fitted, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        rmse = (mean - truth).square().mean().sqrt()
        print(f"torchkernels: map {seconds:.1f} s, RMSE {rmse:.4f}, peak {peak:.1f} GiB", flush=True)

        some = torch.randperm(len(cells))[:checked]
        (x,), y, model = model.train_inputs, model.train_targets, model.double()
        x, chosen = x.double(), cells[some].double()
        solver = model.kernel(x).add_diagonal(model.likelihood.noise).solver()
        expected = []
        for part in chosen.split(50):
            prior = model.kernel(part, diag=True)
            solution, energy = solver.answer(model.kernel(x, part).to_dense(), Goal(1e-3, torch.inf, prior))
            expected.append(torch.stack([model.mean(part) + solution.mT @ (y - model.mean(x)), prior - energy]))
        means, variances = torch.cat(expected, 1)
        errors = (variance[some] / variances - 1).abs()
        print(
            f"against {checked} full solves: mean {(mean[some] - means).norm() / (means - y.mean()).norm():.0e}, "
            f"variance {errors.median():.2%} at the median and {errors.max():.2%} at worst"
        )


def gpboost(x: Tensor, y: Tensor, cells: Tensor, truth: Tensor) -> None:
    import gpboost

    def with_trend(points: Tensor) -> Tensor:
        return torch.nn.functional.pad(points, (1, 0), value=1).double().numpy()

    start = time.perf_counter()
    model = gpboost.GPModel(gp_coords=x.double().numpy(), cov_function="exponential", gp_approx="vecchia")
    model.fit(y.double().numpy(), X=with_trend(x))
    fitted = time.perf_counter()
    print(f"GPBoost: fit {fitted - start:.1f} s, loss {model.get_current_neg_log_likelihood() / len(x):.4f}")
    model.set_prediction_data(num_neighbors_pred=100)
    mean = model.predict(gp_coords_pred=cells.double().numpy(), X_pred=with_trend(cells), predict_var=True)["mu"]
    rmse = (torch.tensor(mean) - truth).square().mean().sqrt()
    print(f"GPBoost: map {time.perf_counter() - fitted:.1f} s, RMSE {rmse:.4f}")
    print(model.get_cov_pars(), model.get_coef())


def satellite(options: argparse.Namespace) -> None:
    """Land temperatures under clouds, with a linear trend and an exponential kernel."""
    table = pd.read_csv(options.data / "satellite.csv.gz").dropna(subset="TrueTemp")
    points = torch.tensor(table[["Lon", "Lat"]].to_numpy())
    points, values = (points - points.mean(0)).float(), torch.tensor(table["TrueTemp"].to_numpy()).float()
    seen = torch.tensor(table["MaskTemp"].notna().to_numpy())
    model = Model(points[seen], values[seen], tk.ScaleKernel(tk.MaternKernel(0.5)))
    model.mean = gpytorch.means.LinearMean(2)
    ours(model, points[~seen], values[~seen], options.checked)
    if options.peer:
        gpboost(points[seen], values[seen], points[~seen], values[~seen])


def million(options: argparse.Namespace) -> None:
    """A Matérn-5/2 field of lengthscale 0.1 on the unit square, by random features, with noise of variance 0.01."""
    points = torch.rand(options.points * 11 // 10, 2)
    rates = torch.randn(2, 1024) / torch.distributions.Gamma(2.5, 2.5).sample([1024]).sqrt() / 0.1
    phases = 2 * torch.pi * torch.rand(1024)
    field = torch.cat([(part @ rates + phases).cos_().sum(1) for part in points.split(4096)]) / 512**0.5
    x, y = points[: options.points], field[: options.points] + 0.1 * torch.randn(options.points)
    model = Model(x, y, tk.ScaleKernel(tk.MaternKernel(2.5)))
    ours(model, points[options.points :], field[options.points :], options.checked)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["satellite", "million"])
    parser.add_argument("--data", type=Path, default=Path("../data"), help="the folder of satellite.csv.gz")
    parser.add_argument("--points", type=int, default=10**6)
    parser.add_argument("--checked", type=int, default=CHECKED, help="how many cells to compare with full solves")
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    torch.manual_seed(0)
    {"satellite": satellite, "million": million}[options.job](options)


if __name__ == "__main__":
    main()
