"""The Gaussian process that the command fits, on standardised data."""

import gpytorch
import torch
from torch import Tensor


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
