"""Solves and log-determinants of a covariance plus diagonal noise, to a stated accuracy."""
