"""The kernels, declared by family."""
