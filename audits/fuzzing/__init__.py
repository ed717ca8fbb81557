"""Random small mechanisms, whose audits are held against brute force in plain NumPyro."""
