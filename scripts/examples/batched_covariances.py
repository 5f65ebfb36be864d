"""Runs the code of docs/guides/batches.md."""

from guide import GUIDES, run

run(GUIDES["batches"])
