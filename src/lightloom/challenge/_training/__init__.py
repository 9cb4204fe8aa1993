"""The trainer, the description of a method, and the record and storage of a run."""
