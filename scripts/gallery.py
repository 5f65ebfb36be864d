"""Draws docs/images/gallery.png: each family's profile, and samples from its prior."""

from pathlib import Path

import torch
from matplotlib.figure import Figure

import torchkernels as tk

KERNELS = {
    "RBF": tk.RBFKernel(lengthscale=1),
    "Matern(2.5)": tk.MaternKernel(lengthscale=1),
    "Matern(0.8)": tk.MaternKernel(0.8, lengthscale=1),
    "Exponential": tk.ExponentialKernel(),
    "RQ(alpha=0.3)": tk.RQKernel(alpha=0.3, lengthscale=1),
    "Cauchy": tk.CauchyKernel(),
    "GammaExponential(1.6)": tk.GammaExponentialKernel(gamma=1.6),
    "GammaRational(beta=0.3)": tk.GammaRationalKernel(beta=0.3, gamma=1.6),
    "StudentT(0.5)": tk.StudentTKernel(degree=0.5),
    "PiecewisePolynomial(q=1)": tk.PiecewisePolynomialKernel(1, lengthscale=2),
    "Wave": tk.WaveKernel(lengthscale=0.3),
    "Periodic": tk.PeriodicKernel(period_length=3, lengthscale=1),
    "GaussianSpectral": tk.GaussianSpectralKernel(frequency=0.8, bandwidth=0.08),
    "SpectralMixture": tk.SpectralMixtureKernel(2, mixture_means=[0.2, 1.3], mixture_scales=0.05, mixture_weights=0.5),
    "Cosine": tk.CosineKernel(period_length=1.5),
    "Wavelet": tk.WaveletKernel(),
    "Linear": tk.LinearKernel(offset=1),
    "Polynomial": tk.PolynomialKernel(variance=0.1),
    "Exponentiated": tk.ExponentiatedKernel(variance=0.1),
    "Anchored(Power)": tk.AnchoredKernel(tk.PowerKernel()),
    "Anchored(Log)": tk.AnchoredKernel(tk.LogKernel(gamma=2)),
}


def main() -> None:
    torch.manual_seed(0)
    x, figure = torch.linspace(-4, 6, 501, dtype=torch.float64), Figure(figsize=(13, 11), layout="constrained")
    for panel, (name, kernel) in zip(figure.subfigures(7, 3).flat, KERNELS.items(), strict=True):
        profile, samples = panel.subplots(1, 2, width_ratios=(2, 3))
        with torch.no_grad():
            profile.plot(x, kernel(x, x.new_ones(1)).to_dense(), color="black", linewidth=1)
            samples.plot(x, kernel(x).add_jitter(1e-8).cholesky() @ torch.randn(len(x), 3).to(x), linewidth=0.8)
        panel.suptitle(name, fontsize=10)
        for axes in (profile, samples):
            axes.tick_params(labelsize=7)
    figure.savefig(Path(__file__).parents[1] / "docs/images/gallery.png", dpi=80)


if __name__ == "__main__":
    main()
