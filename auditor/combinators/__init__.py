"""Combinators build mechanisms from other mechanisms, with the claims that theory gives them."""
