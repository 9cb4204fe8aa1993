"""Experiments of many runs: challenges, leaderboards and hyperparameter sweeps."""
