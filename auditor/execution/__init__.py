"""Runs a mechanism in other processes. What those processes import from here needs no JAX."""
