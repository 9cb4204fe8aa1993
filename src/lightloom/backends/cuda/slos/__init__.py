"""SLOS and polynomial expansions: kernels, index tables and launch plans."""
