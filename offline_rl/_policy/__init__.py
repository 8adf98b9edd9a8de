"""A policy: an actor with its scalers, from raw observations to actions in the environment's units."""
