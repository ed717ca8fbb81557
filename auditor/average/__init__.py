"""Measures privacy and generalization on datasets that are drawn from a population."""
