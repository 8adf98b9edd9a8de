"""One function for each command. Import them from `offline_rl`."""
