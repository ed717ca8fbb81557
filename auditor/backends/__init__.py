"""Runs a mechanism: compiled, eagerly, as a black box, or in other processes.

The modules that a black box's worker process imports must not import JAX.
"""
