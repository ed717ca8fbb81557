"""Stored reports against today's code: replays and baselines."""
