"""Keeps BoTorch's pathwise sampling from taking one of our kernels for the stock class that it inherits from.

Importing BoTorch changes GPyTorch's settings, so the check is registered only once the program has imported it.
"""

import math
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import gpytorch

from ..kernels.matern import MaternKernel
from ..kernels.radial import RBFKernel

_GENERATORS = "botorch.sampling.pathwise.features.generators"


def guard_pathwise_sampling() -> None:
    if _GENERATORS in sys.modules:
        _register(sys.modules[_GENERATORS])
    else:
        sys.meta_path.insert(0, _AfterImport())


class _AfterImport(MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target) if name == _GENERATORS else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: Any) -> None:
                execute(module)
                _register(module)

            spec.loader.exec_module = execute_and_register
        return spec


def _register(generators: Any) -> None:
    dispatcher = generators.GenKernelFeatures

    @dispatcher.register((RBFKernel, MaternKernel))
    def features(kernel: Any, **options: Any) -> Any:
        if not _has_stock_spectrum(kernel):
            raise NotImplementedError(
                f"BoTorch's pathwise sampling would draw from another kernel than {kernel}. It knows RBFKernel, and "
                "MaternKernel with one finite order, under the Euclidean norm. Use torchkernels.sample_paths."
            )
        stock = gpytorch.kernels.RBFKernel if isinstance(kernel, RBFKernel) else gpytorch.kernels.MaternKernel
        return dispatcher.dispatch(stock)(kernel, **options)


def _has_stock_spectrum(kernel: Any) -> bool:
    own, base = type(kernel), RBFKernel if isinstance(kernel, RBFKernel) else MaternKernel
    same_formula = all(getattr(own, name, None) is getattr(base, name, None) for name in ("formula", "express"))
    one_order = base is RBFKernel or (not kernel.batch_shape if kernel.learn_nu else kernel.nu < math.inf)
    return same_formula and one_order and kernel.stays_lazy() and kernel.norm == 2
