"""Building environments, and running policies in them."""
