"""Keeps torch.compile out of code that traces formulas and launches its own kernels."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """torch.compiler.disable, without importing the compiler in programs that never use it."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return cast(Function, wrapper)
