"""Explains a violation, so that the user can mend it. No verdict rests on this package."""
