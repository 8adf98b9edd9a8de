"""What a dataset looks like: its spaces, its manifest, and the codec between logged and stored values."""
