"""Using a trained run: loading its policy, scoring it, filming it and recording data with it."""
