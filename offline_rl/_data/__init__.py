"""Sources, checks and the store. The only layer that knows dataset formats."""
