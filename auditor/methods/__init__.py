"""The ways to bound a privacy loss from below."""
