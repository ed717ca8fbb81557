"""The ways to run a mechanism: compiled, plain, as a black box, and in other processes.

What a black box's worker process imports from here needs no JAX.
"""
