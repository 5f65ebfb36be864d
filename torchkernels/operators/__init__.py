"""LinearOperators for kernel matrices, their sums with noise, and posteriors."""
