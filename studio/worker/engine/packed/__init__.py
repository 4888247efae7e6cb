"""The packed engine: rows laid end to end, lean layers, and CUDA graphs."""
