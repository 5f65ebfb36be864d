"""The Numba backend: tile loops in explicit vector instructions, compiled by Numba's JIT engine."""
