"""Runs the code of docs/guides/deep-kernels.md."""

from guide import GUIDES, run

run(GUIDES["deep-kernels"])
