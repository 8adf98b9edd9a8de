"""One module for each format. Each turns blocks into a file's content, and keeps users' text as text."""
