"""Using a trained run: calling its policy and its critics, scoring it, filming it and recording data with it."""
