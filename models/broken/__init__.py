"""Mechanisms that break their claims, each in one way. The audit must catch them all."""
