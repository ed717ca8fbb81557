"""The trusted core holds what must be right for a bound to be valid, whatever the search chose."""
