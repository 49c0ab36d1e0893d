"""Ways to round a weight that beat rounding to nearest: one module for each."""
