"""Products and gradients in linear time: negligible tiles are skipped, and far boxes act through grids of points."""
