"""Semi-private learners with a planted bug each."""
