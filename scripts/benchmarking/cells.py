"""A benchmark's cells, and how each library spells their kernels."""

import itertools
import operator
import tomllib
from functools import reduce
from pathlib import Path
from typing import Any, Literal

import gpytorch
import torch
from pydantic import BaseModel, ConfigDict

import torchkernels

OURS = "torchkernels"
LETTERS = 4


class Cell(BaseModel):
    """One workload. In a config, a list of values for any field but `peers` gives one cell for each."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())

    group: str
    work: Literal[
        "product", "dense", "diagonal", "startup", "ranks",
        "step", "predict", "fit", "prior", "posterior", "paths", "acquisition",
    ] = "product"  # fmt: skip
    backward: Literal["none", "parameters", "all"] = "none"
    """For a product, the backward pass alone is timed. For other work, both passes are."""
    kernel: str = "Matern52"
    ard: bool = True
    """Whether a model has a lengthscale for each axis."""
    model: Literal[
        "exact", "trend", "deep", "network", "multitask", "gradients", "SGPR", "SKI", "SVGP", "classifier"
    ] = "exact"
    data: str = "normal"
    """normal or uniform. For a matrix also clustered or letters, and for a model field, stamps, terrain or a file."""
    n: int = 0
    m: int = 0
    """The number of columns of a cross-covariance, or of test points. 0 gives a symmetric matrix."""
    d: int = 8
    columns: int = 11
    """Or the number of draws."""
    inducing: int = 0
    batch: int = 0
    lengthscale: float = 1.0
    noise: float = 0.0
    """If it is 0, a model starts at GPyTorch's initial values, whatever the lengthscale."""
    dtype: Literal["float32", "float64"] = "float32"
    fitted: bool | Literal["fully"] = False
    """By Adam on a subset, or fully: by `fit` on all points."""
    reuse: bool = False
    """Whether the operator is built once outside the timing, as in a solver."""

    peers: tuple[str, ...] = ("stock", "keops")
    rehearsal: int = 0
    """For a job of minutes: the number of points on which ours runs beforehand, to compile. 0 is all."""
    on_request: bool = False
    """Whether it runs only when its group is named."""
    headline: str = ""
    """Its name among the whole jobs of docs/performance.md."""

    @property
    def on_model(self) -> bool:
        return self.work not in ("product", "dense", "diagonal", "startup", "ranks")

    def workload(self) -> dict[str, Any]:
        """The fields that tell its record from others."""
        return self.model_dump(exclude_defaults=True, exclude={"peers", "rehearsal", "on_request", "headline"})


def read_cells(path: Path) -> list[Cell]:
    cells = []
    for table in tomllib.loads(path.read_text())["cells"]:
        choices = [value if isinstance(value, list) and name != "peers" else [value] for name, value in table.items()]
        cells += [Cell(**dict(zip(table, values, strict=True))) for values in itertools.product(*choices)]
    return cells


def namespace(library: str) -> Any:
    return {OURS: torchkernels, "keops": gpytorch.kernels.keops}.get(library, gpytorch.kernels)


def make_kernel(name: str, library: str, num_dims: int, lengthscale: float | None, **options: Any) -> Any:
    """None if `library` has no such kernel."""
    k, composites = namespace(library), namespace(OURS if library == OURS else "stock")
    special = {
        "Matern52": lambda: k.MaternKernel(2.5, **options),
        "Matern32": lambda: k.MaternKernel(1.5, **options),
        "Matern12": lambda: k.MaternKernel(0.5, **options),
        "Matern(nu=0.8)": lambda: k.MaternKernel(0.8, **options),
        "Matern(learn_nu)": lambda: k.MaternKernel(2.2, learn_nu=True, **options),
        "Polynomial": lambda: k.PolynomialKernel(3, **options),
        "Mahalanobis": lambda: k.MahalanobisKernel(num_dims, **options),
        "GaussianSpectral": lambda: k.GaussianSpectralKernel(ard_num_dims=num_dims, **options),
        "SpectralMixture": lambda: k.SpectralMixtureKernel(4, num_dims),
        "HammingIMQ": lambda: k.HammingIMQKernel(LETTERS),
        "RBFGrad": lambda: k.RBFKernelGrad(**options),
        "Matern52Grad": lambda: k.Matern52KernelGrad(**{"ard_num_dims": num_dims} | options),
        "QuasiPeriodic": lambda: k.MaternKernel(1.5) * k.PeriodicKernel().initialize(period_length=100, lengthscale=1),
        "Anchored": lambda: k.AnchoredKernel(k.PowerKernel(**options)),
        "dynaml.Mahalanobis": lambda: k.dynaml.MahalanobisKernel([1.0] * num_dims, **options),
        "CO2": lambda: reduce(
            operator.add,
            map(
                composites.ScaleKernel, [k.RBFKernel(), k.RBFKernel() * k.PeriodicKernel(), k.RQKernel(), k.RBFKernel()]
            ),
        ),
        "Additive": lambda: composites.AdditiveKernel(*[k.RBFKernel(active_dims=[axis]) for axis in range(num_dims)]),
    }
    try:
        kernel = special[name]() if name in special else operator.attrgetter(f"{name}Kernel")(k)(**options)
    except (AttributeError, RuntimeError):
        if library == OURS:
            raise
        return None
    for part in kernel.modules():
        if lengthscale is not None and getattr(part, "has_lengthscale", False):
            part.lengthscale = torch.tensor(lengthscale)
    return kernel
