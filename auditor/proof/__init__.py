"""Proves an upper bound on a mechanism's loss over its whole domain, from its traced program."""
