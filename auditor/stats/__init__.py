"""The bounds rest on these statistics, which need only NumPy and SciPy."""
