"""Confidence bounds, in NumPy and SciPy alone."""
