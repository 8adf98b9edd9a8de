"""One reader for each file format. Each yields a table of rows."""
