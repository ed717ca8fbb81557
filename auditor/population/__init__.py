"""The records that a population gives, and the loss of a release on them."""
