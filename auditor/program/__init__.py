"""The trusted reading of a model: its traced program, the analyses of it, and runs of it."""
