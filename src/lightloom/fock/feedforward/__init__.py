"""Circuits with mid-circuit measurement, photon injection and feed-forward."""
