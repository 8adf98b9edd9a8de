"""From run folders to tables, figures and a page. Runs become `results`, then `tables`, then `sections`."""
