"""The Gaussian process that the command fits, on standardised data."""

import operator
from typing import Any

import gpytorch
import numpy as np
import torch
from torch import Tensor

import torchkernels

from .config import Config, ConfigError, Kernel, suggestion
from .datasets import Dataset

# These wrap other kernels, are bases for a user's formula, or need inputs that are not standardised.
NEED_CODE = {
    f"{name}Kernel"
    for names in (
        ("Additive", "Anchored", "Gradient", "InducingPoint", "LCM", "Multitask", "Product", "Scale", "Spherical"),
        ("AxisProduct", "Distance", "DotProduct", "Formula"),
        ("HammingIMQ", "Index"),
    )
    for name in names
}


class Model(gpytorch.models.ExactGP):
    """`centre` and `spread` hold the mean and standard deviation of each input, and last of the target."""

    def __init__(self, x: Tensor, y: Tensor, kernel: gpytorch.kernels.Kernel, centre: Tensor, spread: Tensor) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), kernel
        self.centre, self.spread = centre, spread
        self.to(x)

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

    @torch.no_grad()
    def predict(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of a new observation. Inputs and results are in the data's own units."""
        predicted = self.likelihood(self._posterior(inputs))
        return self._in_units(predicted.mean), predicted.stddev.cpu().double() * self.spread[-1]

    @torch.no_grad()
    def predict_mean(self, inputs: Tensor) -> Tensor:
        return self._in_units(self._posterior(inputs).mean)

    def _posterior(self, inputs: Tensor) -> gpytorch.distributions.MultivariateNormal:
        with gpytorch.settings.debug(False):  # It warns if the inputs are those of training.
            return self.eval()(((inputs - self.centre[:-1]) / self.spread[:-1]).to(self.train_targets))

    def _in_units(self, values: Tensor) -> Tensor:
        return values.cpu().double() * self.spread[-1] + self.centre[-1]


def make_model(config: Config, data: Dataset, training: Tensor, device: torch.device) -> Model:
    table = torch.cat([data.inputs, data.targets[:, None]], 1)[training]
    unit = 2.0 ** torch.frexp(table.abs().amax(0)).exponent.sub(1).double()  # Exact, and keeps the squares in range.
    centre, spread = (table / unit).mean(0) * unit, (table / unit).std(0) * unit
    spread = torch.where(spread > 0, spread, 1)
    table = ((table - centre) / spread).to(device, getattr(torch, config.dtype))
    kernel = make_kernel(config.kernel, len(data.input_names))
    model = Model(table[:, :-1].clone(), table[:, -1].clone(), kernel, centre, spread)
    model.likelihood.noise = config.training.initial_noise
    return model


def make_kernel(config: Kernel, num_dims: int) -> Any:
    if config.name in NEED_CODE:
        raise ConfigError(f"Cannot use kernel {config.name}: it is built in Python, from more than a config can give.")
    known = [name for name in torchkernels.__all__ if name.endswith("Kernel") and name not in NEED_CODE]
    known += [
        f"{module}.{name}" for module in ("dynaml", "mlkernels") for name in getattr(torchkernels, module).__all__
    ]
    if config.name not in known:
        raise ConfigError(f"Unknown kernel {config.name!r}. {suggestion(config.name, known)}")
    if "batch_shape" in config.options:
        raise ConfigError("kernel.options cannot have a batch_shape, since the command fits one model.")
    try:
        num_active = np.size(config.options.get("active_dims", range(num_dims)))
        base = operator.attrgetter(config.name)(torchkernels)(
            **{"ard_num_dims": num_active} if config.ard else {}, **config.options
        )
        base.refuse_if_indefinite(num_dims)
    except (TypeError, ValueError) as failure:
        raise ConfigError(f"Cannot use kernel {config.name}: {failure}") from None
    return torchkernels.ScaleKernel(base, outputscale=1.0)
