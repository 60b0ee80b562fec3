"""The pipeline, its two drivers, and the public `Guard`."""
