"""Turns a mechanism into batches of runs."""
