"""Accounts for a mechanism's noise, by recording it on one dataset and replaying it on another."""
