"""Joint draws in linear memory, and draws as functions."""

from .paths import Paths, sample_paths

__all__ = ["Paths", "sample_paths"]
