"""From run folders to tables, figures and a page. `write.py` is the way in. Nothing here imports torch."""
