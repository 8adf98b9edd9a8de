"""Logs with one row for each step: their file formats, their columns, and how rows become episodes."""
