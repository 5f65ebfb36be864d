"""Runs the code of docs/guides/bayesian-optimisation.md."""

from guide import GUIDES, run

run(GUIDES["bayesian-optimisation"])
