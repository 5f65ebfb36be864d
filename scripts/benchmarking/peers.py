"""The jobs of peers that are not built on GPyTorch. All of them run on the CPU, in float64."""

from typing import Any

import numpy as np
import torch

from .measure import Job
from .problem import Problem

_PREDICTION_NEIGHBOURS = 100


def _arrays(problem: Problem) -> list[np.ndarray]:
    return [part.double().cpu().numpy() for part in problem.data]


def _scikit_learn(problem: Problem) -> Job:
    """A fit of a scaled Matérn-5/2 with ARD and noise, from GPyTorch's start."""
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import Matern, WhiteKernel

    (x, y, *_), start = _arrays(problem), np.log(2)
    kernel = start * Matern([start] * x.shape[1], nu=2.5) + WhiteKernel(start, (1e-4, 1e5))
    return Job(
        lambda _: GaussianProcessRegressor(kernel).fit(x, y),
        lambda model: {"loss": -model.log_marginal_likelihood_value_ / len(x)},
    )


def _gpboost(problem: Problem) -> Job:
    """Vecchia's approximation of an exponential kernel with a linear trend. It predicts at our parameters."""
    import gpboost

    x, y, test_x, _ = _arrays(problem)

    def new_model() -> Any:
        return gpboost.GPModel(gp_coords=x, cov_function="exponential", gp_approx="vecchia")

    if problem.cell.work == "fit":
        return Job(
            lambda _: new_model().fit(y, X=np.c_[np.ones(len(x)), x]),
            lambda model: {"loss": model.get_current_neg_log_likelihood() / len(x)},
        )

    ours = problem.model("stock").requires_grad_(False)
    parameters = [ours.likelihood.noise, ours.kernel.outputscale, ours.kernel.base_kernel.lengthscale]
    residuals = y - ours.mean(problem.data.x).cpu().numpy()

    def predict(model: Any) -> dict[str, np.ndarray]:
        model.set_prediction_data(num_neighbors_pred=_PREDICTION_NEIGHBOURS)
        values = np.array([value.item() for value in parameters])
        return model.predict(
            y=residuals, gp_coords_pred=test_x, cov_pars=values, predict_var=True, predict_response=False
        )

    def errors(found: dict[str, np.ndarray]) -> dict[str, float]:
        mean, variance = (torch.tensor(found[name], device=problem.device) for name in ("mu", "var"))
        return problem.prediction_errors((mean + ours.mean(problem.data.test_x), variance))

    return Job(predict, errors, new_model)


def _celerite(problem: Problem) -> Job:
    """The loss of Matérn-3/2 on a line. The NumPy interface gives no gradient."""
    import celerite2

    (x, y, *_), length = _arrays(problem), problem.cell.lengthscale
    order = x[:, 0].argsort()
    times, values = x[order, 0], y[order]

    def loss(_: None) -> float:
        process = celerite2.GaussianProcess(celerite2.terms.Matern32Term(sigma=1.0, rho=length, eps=1e-3 / length))
        process.compute(times, diag=problem.cell.noise)
        return -process.log_likelihood(values) / len(values)

    return Job(loss, lambda found: {"loss_error": abs(found - problem.exact_losses.item())})


OUTSIDE = {"scikit-learn": _scikit_learn, "gpboost": _gpboost, "celerite2": _celerite}
