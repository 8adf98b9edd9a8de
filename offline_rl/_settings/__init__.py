"""Typed settings, how presets and overrides resolve to them, and the registry of algorithms."""
