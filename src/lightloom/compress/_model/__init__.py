"""Load a transformers model, run it one layer at a time, and save it."""
