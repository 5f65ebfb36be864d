"""Times whole fits. From scripts/: python -m benchmarking.fits {sets,small,problems}"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpytorch
import torch
from torch import Tensor

import torchkernels as tk

from .fit_problems import KINDS, Model, dense_standard_errors, lbfgs, loss_of, problem
from .models import load_data

ADAM_STEPS, ADAM_RATE, MARGIN = 100, 0.1, 0.002
SETS = ["elevators", "pol", "kin40k", "protein", "terrain"]


def _model(kernels: Any, x: Tensor, y: Tensor) -> Model:
    return Model(x, y, kernels.ScaleKernel(kernels.MaternKernel(2.5, ard_num_dims=x.shape[1]))).to(x)


def _timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


def adam(model: Model) -> float:
    optimiser = torch.optim.Adam(model.parameters(), ADAM_RATE)
    for _ in range(ADAM_STEPS):
        optimiser.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimiser.step()
    return loss.item()


def sets(options: argparse.Namespace) -> None:
    """`fit`, and a user's own Adam loop."""
    for name in options.sets:
        x, y, _ = load_data(name, options.points, 0, options.data, torch.device(options.device))
        tk.fit(_model(tk, x[:3000], y[:3000]))  # Compiles.
        seconds, result = _timed(tk.fit, _model(tk, x, y))
        slow, loss = _timed(adam, _model(tk, x, y))
        print(
            f"{name}, N={len(x):,}: fit {seconds:.1f} s, {result.evaluations} evaluations, loss {result.loss:.4f} | "
            f"Adam {slow:.1f} s, loss {loss:.4f} | {slow / seconds:.1f}x{' WORSE' * (result.loss > loss + MARGIN)}",
            flush=True,
        )


def small(options: argparse.Namespace) -> None:
    """The same scaled Matérn-5/2 with ARD and noise, from the same start, in float64. Medians over three sets."""
    from botorch.fit import fit_gpytorch_mll
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process import kernels as sk

    def botorch(x: Tensor, y: Tensor) -> float:
        model = _model(gpytorch.kernels, x, y)
        model.transform_inputs = lambda X: X  # BoTorch's loss asks its own models for this.
        fit_gpytorch_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model))
        return loss_of(model.train()).item()

    def scikit(x: Tensor, y: Tensor) -> float:
        kernel = 0.693 * sk.Matern([0.693] * x.shape[1], nu=2.5) + sk.WhiteKernel(0.693, (1e-4, 1e5))
        return -GaussianProcessRegressor(kernel).fit(x.numpy(), y.numpy()).log_marginal_likelihood_value_ / len(x)

    libraries = {"fit": lambda x, y: tk.fit(_model(tk, x, y)).loss, "BoTorch": botorch, "scikit-learn": scikit}
    for size in (50, 100, 300, 1000):
        for name in ("terrain", "airfoil", "concrete"):
            x, y, _ = (part.double() for part in load_data(name, size, 0, options.data, torch.device("cpu")))
            cells = []
            for library, work in libraries.items():
                runs = [_timed(work, x, y) for _ in range(3 if size < 1000 or library == "fit" else 1)]
                cells.append(
                    f"{library} {1e3 * statistics.median(run[0] for run in runs):.0f} ms, loss {runs[0][1]:.4f}"
                )
            print(f"{name}, N={size}:", " | ".join(cells), flush=True)


def problems(_: argparse.Namespace) -> None:
    """`fit` against L-BFGS from the same start, and its standard errors against the dense Hessian's."""
    for kind in KINDS:
        for seed, size in enumerate((60, 150, 400)):
            result, best = tk.fit(model := problem(kind, size, seed)), lbfgs(problem(kind, size, seed))
            dense = dense_standard_errors(model)
            ratios = torch.cat([(errors / dense[name]).flatten() for name, errors in result.standard_errors.items()])
            print(
                f"{kind}, N={size}: {result.evaluations} evaluations, loss {result.loss - best:+.4f} against L-BFGS"
                f"{' WORSE' * (result.loss > best + MARGIN)}{' UNCONVERGED' * (not result.converged)}, "
                f"standard errors over the Hessian's {[round(ratio, 2) for ratio in ratios.tolist()]}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["sets", "small", "problems"])
    parser.add_argument("--data", type=Path, default=Path("../data"), help="the folder of NAME.csv.gz regression sets")
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--points", type=int, default=14_000)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    {"sets": sets, "small": small, "problems": problems}[options.table](options)


if __name__ == "__main__":
    main()
