"""Keeps Triton working when its cache is not."""

import tempfile
from collections.abc import Callable
from typing import Any

import triton


def with_working_cache(launch: Callable[[], Any]) -> None:
    """Triton fails on a cache that is read-only or truncated. It then compiles in a temporary folder."""
    try:
        launch()
    except (OSError, ValueError, ImportError, RuntimeError):
        with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            launch()
