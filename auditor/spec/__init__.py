"""What users write: claims, domains and mechanisms. Nothing here imports JAX."""
