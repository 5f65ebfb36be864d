"""Fits an exact GP's parameters."""

from .fit import FitResult, fit

__all__ = ["FitResult", "fit"]
