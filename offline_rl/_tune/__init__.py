"""`tune`: a `search` over a `space` of settings, scored by an `objective`, and then a `confirmation` of its winner."""
