"""What all our kernels share: calling, batch indexing, validity and printing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from numbers import Real
from typing import Any, ClassVar, Self

import gpytorch
import torch
from torch import Tensor

from ..batching import common_shape
from ..errors import IndefiniteKernelError
from ..installation import install
from ..operators.eager import eager
from ..operators.exact import ExactOperator
from ..prediction.strategy import prediction_strategy
from .hyperparameters import Hyperparameter
from .lazy import LazyKernelMatrix, diagonal_of
from .namesakes import NAMESAKES
from .result import ForwardResult

# GPyTorch's kernels once took these, and its docs and BoTorch's recipes still pass some. It ignores them, as we do.
_IGNORED_KEYWORDS = ("eps", "dtype", "device", "batch_size", "num_dimensions", "param_transform", "inv_param_transform")


class Kernel(gpytorch.kernels.Kernel):
    """The base of every kernel here, declared or composite."""

    hyperparameters: ClassVar[dict[str, Hyperparameter]] = {}
    _is_composite: ClassVar[bool] = True

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Not on import, and not in __init__, which unpickling skips.
        install()
        return super().__new__(cls)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A property may stand in for a hyperparameter, and compute it from the raw value in its own way.
        attributes = {
            name: value
            for owner in reversed(cls.__mro__)
            for name, value in vars(owner).items()
            if not isinstance(value, property)
        }
        cls.hyperparameters = {name: value for name, value in attributes.items() if isinstance(value, Hyperparameter)}

    def _set_up(
        self,
        ard_num_dims: int | None = None,
        batch_shape: Sequence[int] | None = None,
        active_dims: Sequence[int] | Tensor | None = None,
        **options: Any,
    ) -> None:
        """Stands in for the constructors of GPyTorch's classes, which ignore unknown keywords and initial values."""
        gpytorch.Module.__init__(self)
        self.ard_num_dims = None if ard_num_dims is None else positive_integer("ard_num_dims", ard_num_dims)
        self._batch_shape, self.distance_module = torch.Size(() if batch_shape is None else batch_shape), None
        if active_dims is not None and not torch.is_tensor(active_dims):
            active_dims = torch.tensor(active_dims, dtype=torch.long)
        self.register_buffer("active_dims", active_dims)
        for hyperparameter in self.hyperparameters.values():
            hyperparameter.register(self, options)
        # GPyTorch's kernels take the last two even where they have no lengthscale.
        ignored = (*_IGNORED_KEYWORDS, "lengthscale_prior", "lengthscale_constraint")
        unknown = [name for name in options if name not in ignored]
        if unknown:
            known = ", ".join(self.hyperparameters) or "none"
            raise TypeError(
                f"{type(self).__name__} got an unexpected keyword argument {unknown[0]!r}. Its parameters: {known}."
            )

    def operator(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> ExactOperator:
        """The matrix for inputs whose active dimensions are already selected."""
        raise NotImplementedError

    @eager
    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Any:
        if diag and x1.shape[-2] != x2.shape[-2]:
            raise ValueError(f"diag=True needs as many points in x1 as in x2, not {x1.shape[-2]} and {x2.shape[-2]}.")
        if diag:
            return self.diagonal(x1, x2, last_dim_is_batch, **params)
        return ForwardResult(self.operator(x1, x2, last_dim_is_batch, **params))

    def diagonal(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> Tensor:
        return self.operator(x1, x2, last_dim_is_batch, **params)._diagonal()

    @eager
    def __call__(
        self, x1: Tensor, x2: Tensor | None = None, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Any:
        x1, x2 = self.select(x1, x1 if x2 is None else x2)
        if diag:
            return diagonal_of(self, x1, x2, last_dim_is_batch, **params)
        if not (last_dim_is_batch or self.overrides("forward")):
            self.check_inputs(x1, x2)
        matrix = LazyKernelMatrix(x1, x2, kernel=self, last_dim_is_batch=last_dim_is_batch, **params)
        return matrix if gpytorch.settings.lazily_evaluate_kernels.on() else matrix.evaluate_kernel()

    @staticmethod
    def can_stand_for(stock: Any) -> bool:
        """Whether this class computes the same as its namesake, on the state of this instance of that."""
        return True

    def refuse_batch_of_dims(self, last_dim_is_batch: bool) -> None:
        if last_dim_is_batch:
            raise ValueError(f"{type(self).__name__} does not accept last_dim_is_batch.")

    def overrides(self, name: str) -> bool:
        """Whether a user's subclass, or this instance, has its own version of a method."""
        return name in self.__dict__ or getattr(type(self), name) is not getattr(Kernel, name)

    def select(self, x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
        """The active dimensions of both inputs. A vector is a column of points."""
        active_dims, selected = self._buffers["active_dims"], []
        for name, x in (("x1", x1), ("x2", x2))[: 1 if x2 is x1 else 2]:
            if not torch.is_tensor(x) or not x.dim():
                raise TypeError(f"{name} must be a tensor of shape (..., points, dimensions), not {x!r:.60}.")
            x = x.unsqueeze(-1) if x.dim() == 1 else x
            if active_dims is not None:
                # Checked on the CPU only: on a GPU, reading the indices would stall every call.
                dims = active_dims.reshape(-1).tolist() if active_dims.is_cpu else [0]
                if not 0 <= min(dims) <= max(dims) < x.shape[-1]:
                    raise ValueError(f"active_dims is {dims}, but {name} has {x.shape[-1]} dimensions.")
                x = x.index_select(-1, active_dims.to(x.device))
            selected.append(x)
        return selected[0], selected[-1]

    def check_inputs(self, x1: Tensor, x2: Tensor) -> None:
        size = x1.shape[-1]
        if x2.shape[-1] != size:
            raise ValueError(f"x1 has {size} dimensions and x2 has {x2.shape[-1]}. They must agree.")
        if self.ard_num_dims not in (None, size):
            raise ValueError(
                f"{type(self).__name__} expects {self.ard_num_dims} dimensions (ard_num_dims); the input has {size}."
            )
        if not size or x1.is_complex() or x2.is_complex():
            raise ValueError(f"x1 and x2 must be real, with at least one dimension, not {x1.dtype} {tuple(x1.shape)}.")
        device = next((raw.device for raw in self._parameters.values()), x1.device)
        if not x1.device == x2.device == device:
            raise ValueError(
                f"x1 is on {x1.device}, x2 on {x2.device} and the kernel on {device}. Move them to one device."
            )

    @property
    def batch_shape(self) -> torch.Size:
        if not self._is_composite:
            return self._batch_shape
        return common_shape(self._batch_shape, *[part.batch_shape for part in Kernel.child_kernels(self)])

    @batch_shape.setter
    def batch_shape(self, value: torch.Size) -> None:
        self._batch_shape = value

    def stays_lazy(self) -> bool:
        """Whether evaluating it stores no matrix, because all its parts are ours."""
        if self.overrides("forward") or self.overrides("covar_dist"):
            return False
        return not self._is_composite or all(
            isinstance(child, Kernel) and child.stays_lazy() for child in self.child_kernels()
        )

    def is_positive_definite(self, num_dims: int) -> bool | None:
        """Whether theory says that this is a covariance on inputs of `num_dims` dimensions. None if it is silent.

        The answer holds for the current parameters. With `active_dims`, their number counts.
        """
        return None

    def flaw(self, num_dims: int) -> str | None:
        """Why the kernel is indefinite, and what to use instead. None unless it is known to be."""
        return None

    def active_count(self, num_dims: int) -> int:
        # With last_dim_is_batch, each member sees just one of the active dimensions.
        return num_dims if self.active_dims is None else min(num_dims, self.active_dims.numel())

    def refuse_if_indefinite(self, num_dims: int) -> None:
        # A subclass's `forward` may make a covariance of what this class gives it.
        if not self.overrides("forward") and self.is_positive_definite(num_dims) is False:
            reason = (
                self.flaw(num_dims) or "Its is_positive_definite says so. Use a valid kernel, such as MaternKernel."
            )
            raise IndefiniteKernelError(
                f"{type(self).__name__} is not positive definite on {num_dims}-dimensional inputs, "
                f"so it cannot be a Gaussian process's covariance. {reason}"
            )

    def prediction_strategy(
        self, train_inputs: Any, train_prior_dist: Any, train_labels: Tensor, likelihood: Any
    ) -> Any:
        return prediction_strategy(train_inputs, train_prior_dist, train_labels, likelihood)

    def _set_lengthscale(self, value: Any) -> None:
        if "lengthscale" not in self.hyperparameters:
            raise AttributeError(
                f"{type(self).__name__} has no lengthscale. It has: {', '.join(self.hyperparameters) or 'nothing'}."
            )
        self.lengthscale = value

    def _rebatched(
        self, batch_shape: torch.Size, change: Callable[[Tensor], Tensor], change_child: Callable[[Any], Any]
    ) -> Self:
        """A copy with `change` applied to the parameters, expanded to `batch_shape`. Buffers have no batch."""
        result = deepcopy(self)
        for name, raw in self._parameters.items():
            event_shape = raw.shape[len(self._batch_shape) :]
            result._parameters[name].data = change(raw.detach().expand((*batch_shape, *event_shape))).clone()
        result._batch_shape = change(torch.empty(batch_shape)).shape
        lists = [module for module in result.children() if isinstance(module, torch.nn.ModuleList)]
        owners: list[torch.nn.Module] = [result, *lists]
        for owner in owners:
            for name, child in owner._modules.items():
                if isinstance(child, gpytorch.kernels.Kernel):
                    owner._modules[name] = change_child(child.expand_batch(batch_shape))
        return result

    def __getitem__(self, index: Any) -> Self:
        if not self.batch_shape:
            return self
        index = index if isinstance(index, tuple) else (index,)
        if len(index) > len(self.batch_shape):
            raise IndexError(f"Too many indices for a kernel of batch shape {tuple(self.batch_shape)}.")
        return self._rebatched(self.batch_shape, lambda raw: raw[index], lambda child: child[index])

    def expand_batch(self, *sizes: Any) -> Self:
        batch_shape = torch.Size(sizes if isinstance(sizes[0], int) else sizes[0])
        if batch_shape == self._batch_shape == self.batch_shape:
            return self
        if common_shape(batch_shape, self.batch_shape) != batch_shape:
            raise RuntimeError(
                f"Cannot expand a kernel of batch shape {tuple(self.batch_shape)} to {tuple(batch_shape)}."
            )
        return self._rebatched(batch_shape, lambda raw: raw, lambda child: child)

    def __add__(self, other: gpytorch.kernels.Kernel) -> Kernel:
        return NAMESAKES["AdditiveKernel"].joining(self, other)

    def __mul__(self, other: gpytorch.kernels.Kernel) -> Kernel:
        return NAMESAKES["ProductKernel"].joining(self, other)

    def settings_repr(self) -> dict[str, Any]:
        """The fixed arguments worth printing."""
        return {}

    def __repr__(self) -> str:
        shown = {name: getattr(self, name) for name in self.hyperparameters} | self.settings_repr()
        shown |= {"batch_shape": tuple(self._batch_shape) or None, "active_dims": self.active_dims}
        children = [repr(child) for child in self.child_kernels()]
        items = children + [f"{name}={_short(value)}" for name, value in shown.items() if value is not None]
        if len(children) > 1:
            return (
                f"{type(self).__name__}(\n" + "".join("  " + item.replace("\n", "\n  ") + ",\n" for item in items) + ")"
            )
        return f"{type(self).__name__}({', '.join(items)})"

    def child_kernels(self) -> list[gpytorch.kernels.Kernel]:
        modules = [
            part
            for module in self._modules.values()
            for part in (module if isinstance(module, torch.nn.ModuleList) else [module])
        ]
        return [module for module in modules if isinstance(module, gpytorch.kernels.Kernel)]


def positive_integer(name: str, value: Any) -> int:
    number = value.item() if hasattr(value, "shape") and math.prod(value.shape) == 1 else value
    if not (isinstance(number, Real) and float(number).is_integer() and float(number) >= 1):
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")
    return int(float(number))


def distinct(x1: Tensor, x2: Tensor) -> list[Tensor]:
    """Both inputs, or just the one of a symmetric matrix."""
    return [x1] if x1 is x2 else [x1, x2]


def _short(value: Any) -> str:
    if not torch.is_tensor(value):
        return getattr(value, "__name__", repr(value))
    numbers = [f"{number:.4g}" for number in value.detach().flatten()[:9].tolist()]
    return numbers[0] if value.numel() == 1 else f"[{', '.join(numbers[:8])}{', ...' * (value.numel() > 8)}]"
