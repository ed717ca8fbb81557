"""What helps a reader to act on a finding. No verdict rests on it."""
