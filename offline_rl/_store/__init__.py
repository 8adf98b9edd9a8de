"""Memory-mapped stores: writing, validating, reading and removing them."""
