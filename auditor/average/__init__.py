"""Measurements on datasets that are drawn from a population."""
