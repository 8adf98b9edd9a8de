"""DreamerV3 (Hafner, Pasukonis, Ba and Lillicrap 2025): a world model, and an actor that learns inside it."""
