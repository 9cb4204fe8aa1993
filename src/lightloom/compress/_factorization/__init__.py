"""Choose ranks, and compute the initial factors and gains of each matrix."""
