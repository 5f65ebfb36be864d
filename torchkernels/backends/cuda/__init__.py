"""The Triton backend: generated tile loops, with distances and products on tensor cores."""
