"""Reading a dataset to choose settings for it, and to say what to expect of it."""
