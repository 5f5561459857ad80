"""Arrays on a CUDA device."""
