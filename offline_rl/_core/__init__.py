"""What every layer builds on: errors, console output, files, signals, random numbers and batches."""
