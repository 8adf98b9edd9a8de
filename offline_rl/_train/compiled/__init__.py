"""The compiled engine: an update is recorded as a graph, and Inductor turns that into one shared library."""
