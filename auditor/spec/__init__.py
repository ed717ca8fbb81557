"""This package holds what users write: claims, domains and mechanisms. It imports no JAX."""
