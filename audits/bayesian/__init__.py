"""Everyday Bayesian models, and how well and how quickly `dpaudit compare` answers for them."""
