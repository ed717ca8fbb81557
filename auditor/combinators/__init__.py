"""Mechanisms that are made from other mechanisms, with the claims that theory gives them."""
