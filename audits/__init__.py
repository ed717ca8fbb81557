"""Measurements of the auditor itself, made through its public interface."""
