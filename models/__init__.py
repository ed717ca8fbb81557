"""Correct mechanisms, each a file that a user could have written. Their twins are in `broken`."""
