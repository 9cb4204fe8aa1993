"""Output distributions of linear-optical circuits: evolution, noise, detection and sampling."""
