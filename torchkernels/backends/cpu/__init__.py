"""The Numba backend: tile loops in explicit vector instructions, compiled by Numba's JIT engine."""

import os

IMPORTED_IN = os.getpid()
