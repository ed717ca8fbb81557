"""The trusted core: what must be right for a bound to hold, whatever the search chose."""
