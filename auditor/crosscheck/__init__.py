"""Checks an audit's results against the user's own function, without the audit's analyses."""
