"""Runs the code of docs/guides/time-series.md."""

from guide import GUIDES, run

run(GUIDES["time-series"])
