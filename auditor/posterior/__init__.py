"""Computes the posteriors of models that observe data, and the laws of their releases."""
