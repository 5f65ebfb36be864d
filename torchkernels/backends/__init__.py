"""Evaluates formulas on tiles of point pairs. Nothing here knows a kernel's name."""
