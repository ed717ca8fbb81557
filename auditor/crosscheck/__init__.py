"""Holds what an audit states against the user's own function, with none of the audit's analyses."""
