"""PyTorch modules and readouts for photonic circuits."""
