"""Approximates a covariance plus noise, so that conjugate gradients take few iterations."""
