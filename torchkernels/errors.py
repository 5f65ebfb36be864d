"""The errors that are particular to this package."""

from linear_operator.utils.errors import NotPSDError


class IndefiniteKernelError(ValueError):
    """A kernel that is known not to be positive definite was used as a covariance."""


class SolverError(NotPSDError):
    """A solve cannot reach its accuracy. BoTorch's fitting retries on this, as on any NotPSDError."""
