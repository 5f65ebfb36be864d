"""The errors that are particular to this package."""

from linear_operator.utils.errors import NanError, NotPSDError


class IndefiniteKernelError(ValueError):
    """A kernel that is known not to be positive definite was used as a covariance."""


class NotFiniteError(ValueError, NanError):
    """A solver met NaN or infinity. BoTorch's line search steps back on this, as on any NanError."""


class SolverError(NotPSDError):
    """A solve cannot reach its accuracy. BoTorch's fitting retries on this, as on any NotPSDError."""


class ConvergenceWarning(UserWarning):
    """A fit stopped short of an optimum."""
