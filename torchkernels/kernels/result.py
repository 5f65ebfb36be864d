"""What `forward` returns: a lazy matrix that code written for GPyTorch's kernels can use as the tensor it expects."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from linear_operator import LinearOperator
from torch import Tensor

from ..operators.exact import ExactOperator, adopt, counterpart


class ForwardResult(LinearOperator):
    """Scales, sums and products stay lazy. Any other use that a tensor allows forms the matrix.

    From then on it stands for that tensor, so that changes in place are kept.
    """

    def __init__(self, operator: ExactOperator) -> None:
        self._operator = operator

    @cached_property
    def tensor(self) -> Tensor:
        return self._operator.to_dense().clone()

    def _is_formed(self) -> bool:
        return "tensor" in vars(self)

    def evaluate_kernel(self) -> ExactOperator:
        return adopt(self.tensor) if self._is_formed() else self._operator

    def to_dense(self) -> Tensor:
        return self.tensor if self._is_formed() else self._operator.to_dense()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.tensor if hasattr(Tensor, name) else self.evaluate_kernel(), name)

    def __len__(self) -> int:
        return self.shape[0]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _LAZY_FUNCTIONS.get(func)
        if name and len(args) == 2 and not kwargs:
            first = isinstance(args[0], cls)
            return getattr(args[not first], f"__{name}__" if first else f"__r{name}__")(args[first])
        return func(*_as_tensors(args), **{name: _as_tensors(value) for name, value in (kwargs or {}).items()})


def _as_tensors(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_as_tensors, value))
    return value.tensor if isinstance(value, ForwardResult) else value


_LAZY_FUNCTIONS = {getattr(owner, name): name for owner in (torch, Tensor) for name in ("add", "mul", "matmul")}


def _on_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.tensor, name)(*args, **kwargs)


def _on_operator(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.evaluate_kernel(), name)(*args, **kwargs)


def _property(name: str) -> property:
    def read(self: ForwardResult) -> Any:
        value = getattr(self.evaluate_kernel(), name)
        return ForwardResult(value) if isinstance(value, ExactOperator) else value

    return property(read)


def _lazily(name: str) -> Callable[..., Any]:
    def method(self: ForwardResult, other: Any, **options: Any) -> Any:
        operator = self.evaluate_kernel()
        if torch.is_tensor(other):
            # The operator can take neither another dtype nor another shape.
            scalar = other.shape[-2:].numel() == 1 and other.dtype == operator.dtype
            if self._is_formed() or not (scalar or name.strip("_r") == "matmul"):
                return getattr(self.tensor, name)(other, **options)
        result = getattr(operator, name)(other, **options)
        return ForwardResult(adopt(result)) if isinstance(result, LinearOperator) else result

    return method


_LAZY = ("add", "mul", "div", "matmul", "__add__", "__radd__", "__mul__", "__rmul__", "__truediv__")
_LAZY_PRODUCTS = ("__matmul__", "__rmatmul__")
_DESCRIPTIONS = ("size", "dim", "ndimension", "numel", "cholesky", "solve")
_TENSOR_OPERATORS = ("pow", "rpow", "neg", "abs", "sub", "rsub", "rtruediv", "getitem", "setitem", "iter", "array")
_COMPARISONS = ("lt", "le", "gt", "ge")
for _name, _value in vars(LinearOperator).items():
    if _name in vars(ForwardResult) or _name.startswith("__"):
        continue
    if isinstance(_value, property):
        setattr(ForwardResult, _name, _property(_name))
    elif callable(_value):
        _is_tensors = hasattr(Tensor, _name) and _name not in _DESCRIPTIONS and not _name.startswith("_")
        setattr(ForwardResult, _name, _on_tensor(_name) if _is_tensors else _on_operator(_name))
for _name in (*_LAZY, *_LAZY_PRODUCTS):
    setattr(ForwardResult, _name, _lazily(_name))
for _name in (*_TENSOR_OPERATORS, *_COMPARISONS):
    setattr(ForwardResult, f"__{_name}__", _on_tensor(f"__{_name}__"))

counterpart.register(ForwardResult, ForwardResult.evaluate_kernel)
