"""Holds the report, and renders it as text, JSON, JUnit XML, HTML and figures."""
