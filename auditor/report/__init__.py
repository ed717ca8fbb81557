"""The report, and its forms: text, JSON, JUnit, HTML and figures."""
