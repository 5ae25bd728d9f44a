"""Judging a run against its goals, and against a baseline."""
