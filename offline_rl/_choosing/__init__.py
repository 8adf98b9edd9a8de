"""Judging policies from logged data alone."""
