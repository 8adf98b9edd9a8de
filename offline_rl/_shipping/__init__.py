"""Handing a trained policy on: to Python, as files, as a video."""
