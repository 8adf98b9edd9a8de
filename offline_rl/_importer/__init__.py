"""From a user's log, with one row for each step, to a store. `pipeline.py` lists the stages in order."""
