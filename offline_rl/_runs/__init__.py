"""The run folder: its layout, its records and its lock. Imports no torch."""
