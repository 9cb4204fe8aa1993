"""Circuit descriptions: gates, meshes, decomposition, serialization and drawing."""
