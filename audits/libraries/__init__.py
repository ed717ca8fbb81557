"""Audits of installed DP libraries, each called as its documentation shows."""
