"""Kernels as expression graphs: tracing, derivatives, and each primitive's spelling on every backend."""
