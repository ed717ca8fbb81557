"""Posterior samplers: their densities, and the laws of their releases."""
