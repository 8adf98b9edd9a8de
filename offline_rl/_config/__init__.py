"""Settings, spaces, errors, paths and files: what every other layer builds on. Imports no torch."""
