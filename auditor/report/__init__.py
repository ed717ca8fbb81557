"""The report, and its text and JSON forms."""
