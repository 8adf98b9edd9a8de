"""Shadow mode: a policy's actions on a log, beside the logged ones."""
