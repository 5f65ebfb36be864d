"""LinearOperators for kernel matrices, their sums with noise, and posteriors."""

from . import independent, kronecker, wrappers  # noqa: F401  Each tells `adopt` of the stock operators it replaces.
