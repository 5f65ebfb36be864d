"""Operators that hold float64 parts, whatever the dtype of their results."""

from typing import Any, Self

import torch

from .exact import ExactOperator


class WideOperator(ExactOperator):
    """Subclasses take their parts by position, and `dtype` by keyword."""

    @property
    def dtype(self) -> torch.dtype:
        return self._kwargs["dtype"]

    def _like(self, *parts: Any) -> Self:
        return type(self)(*parts, dtype=self.dtype)

    def type(self, dtype: torch.dtype) -> Self:
        return type(self)(*self._args, dtype=dtype)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        return type(self)(*[part.to(target.device) for part in self._args], dtype=target.dtype)
