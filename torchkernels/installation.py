"""Puts in place what `patches.py` declares, when the first of our kernels is made."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

from .operators.eager import eager

Method = Callable[..., Any]
WRAPPERS: dict[tuple[type, str], tuple[Method, Callable[..., bool]]] = {}
ON_INSTALL: list[Callable[[], None]] = []
_installing, _installed = threading.Lock(), False


def install() -> None:
    global _installed
    with _installing:
        if _installed:
            return
        for (owner, name), (replacement, applies) in WRAPPERS.items():
            setattr(
                owner, name, _wrapped(vars(owner).get(name) or _inherited(owner, name), eager(replacement), applies)
            )
        for action in ON_INSTALL:
            action()
        _installed = True


def _inherited(owner: type, name: str) -> Method:
    """What follows `owner` depends on the instance's class."""
    return wraps(getattr(owner, name))(lambda self, *args, **kwargs: getattr(super(owner, self), name)(*args, **kwargs))


def _wrapped(original: Method, replacement: Method, applies: Callable[..., bool]) -> Method:
    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if applies(*args, **kwargs) else original(*args, **kwargs)

    return method


def wrapping(owner: type, name: str, when: Callable[..., bool]) -> Callable[[Method], Method]:
    """Declares a replacement, which takes the original first. It is called only `when` that says so."""

    def register(replacement: Method) -> Method:
        WRAPPERS[owner, name] = replacement, when
        return replacement

    return register
