"""Declares a learnable parameter once: its raw tensor, constraint, prior, property and constructor keywords."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from gpytorch.constraints import Interval, Positive
from gpytorch.kernels import Kernel
from gpytorch.priors import Prior
from torch import Tensor

from .constraints import NonNegative, UpTo

Value = float | Sequence[Any] | Tensor


class Default(float):
    """An initial value that gives way to a constraint which excludes it, or which brings its own."""


class Hyperparameter:
    """A class attribute NAME of a kernel, stored as `raw_NAME`.

    The constructor then takes `NAME=`, `NAME_prior=` and `NAME_constraint=`.

    Args:
        initial: The value to start at. None starts at the raw value 0, as GPyTorch does.
        constraint: Defaults to `Positive()`. Each kernel gets its own copy.
        per_axis: Whether `ard_num_dims` gives one value per dimension. The shape is then (*batch, 1, dimensions),
            and otherwise (*batch, 1).
        optional: Whether it exists only when one of its keywords is given. If not, it reads as None.
    """

    def __init__(
        self,
        initial: float | None = 1.0,
        constraint: Interval | None = None,
        *,
        per_axis: bool = False,
        optional: bool = False,
    ) -> None:
        self.initial, self.constraint, self.per_axis, self.optional = initial, constraint, per_axis, optional

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.raw_name, self.constraint_name = name, f"raw_{name}", f"raw_{name}_constraint"

    def event_shape(self, kernel: Kernel) -> tuple[int, ...]:
        return (1, kernel.ard_num_dims or 1) if self.per_axis else (1,)

    def register(self, kernel: Kernel, options: dict[str, Any]) -> None:
        """Takes this parameter's keywords out of `options`."""
        value, prior, constraint = (options.pop(self.name + suffix, None) for suffix in ("", "_prior", "_constraint"))
        if self.optional and value is None and prior is None and constraint is None:
            return
        for given, kind, suffix in ((prior, Prior, "prior"), (constraint, Interval, "constraint")):
            if given is not None and not isinstance(given, kind):
                expected = f"gpytorch.{suffix}s.{kind.__name__}"
                raise TypeError(f"Expected {expected} but got {type(given).__name__} for {self.name}_{suffix}.")
        if constraint is None:
            constraint = Positive() if self.constraint is None else deepcopy(self.constraint)
        raw = torch.nn.Parameter(torch.zeros((*kernel._batch_shape, *self.event_shape(kernel))))
        kernel.register_parameter(self.raw_name, raw)
        kernel.register_constraint(self.raw_name, constraint)
        if value is None and self.initial is not None:
            value = Default(self.initial)
        if isinstance(value, Default) and (constraint.initial_value is not None or self._to_raw(kernel, value) is None):
            value = None
        if value is not None:
            self.__set__(kernel, value)
        if prior is not None:
            # Partials of functions can be pickled, and lambdas cannot.
            kernel.register_prior(f"{self.name}_prior", prior, partial(_read, self.name), partial(_write, self.name))

    def __get__(self, kernel: Kernel | None, owner: type | None = None) -> Any:
        if kernel is None:
            return self
        raw = kernel._parameters.get(self.raw_name)
        if raw is None:
            # Pyro's samples stand in as plain attributes, and torch's parametrisations as properties.
            raw = getattr(kernel, self.raw_name) if self.constraint_name in kernel._modules else None
        return None if raw is None else kernel._modules[self.constraint_name].transform(raw)

    def __set__(self, kernel: Kernel, value: Value) -> None:
        if not hasattr(kernel, self.raw_name):
            raise AttributeError(f"This {type(kernel).__name__} has no {self.name}. Ask for one in its constructor.")
        raw = self._to_raw(kernel, value)
        if raw is None:
            raise ValueError(f"{self.name} must be {self.describe_range(kernel)}, not {value}.")
        kernel.initialize(**{self.raw_name: self._fitted(kernel, raw)})

    def _fitted(self, kernel: Kernel, raw: Tensor) -> Tensor:
        shape = getattr(kernel, self.raw_name).shape
        if raw.numel() == shape.numel():
            return raw.reshape(shape)
        if kernel._strict_init and not _expands_to(raw.shape, shape):
            hint = " Set ard_num_dims for one value per dimension." if self.per_axis else ""
            raise ValueError(
                f"{self.name} has shape {tuple(shape)}, and cannot take a value of shape {tuple(raw.shape)}.{hint}"
            )
        return raw

    def _to_raw(self, kernel: Kernel, value: Value) -> Tensor | None:
        """None if the value is out of range."""
        current, constraint = getattr(kernel, self.raw_name), kernel._modules[self.constraint_name]
        tensor = value if torch.is_tensor(value) else torch.tensor(value, dtype=current.dtype)
        tensor = tensor.to(current.dtype).to(current.device)
        raw = constraint.inverse_transform(tensor)
        return raw if raw.isfinite().all() and constraint.check(tensor) else None

    def describe_range(self, kernel: Kernel) -> str:
        constraint = kernel._modules[self.constraint_name]
        low, high = (f"{bound.item():g}" if bound.numel() == 1 else str(bound.tolist()) for bound in constraint)
        closed_above = isinstance(constraint, UpTo) and high != "inf"
        return f"in {'[' if isinstance(constraint, NonNegative) else '('}{low}, {high}{']' if closed_above else ')'}"

    def flat(self, value: Tensor) -> Tensor:
        """`value` as (*batch, count), which is how formulas take it."""
        return value.squeeze(-2) if self.per_axis else value


def _expands_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


def _read(name: str, kernel: Kernel) -> Tensor:
    return getattr(kernel, name)


def _write(name: str, kernel: Kernel, value: Tensor) -> None:
    setattr(kernel, name, value)
