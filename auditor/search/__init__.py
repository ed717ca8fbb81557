"""Looks for the worst pair and event. Nothing found here is a bound until it is confirmed."""
