"""The tuned path: rows laid end to end, lean layers, and CUDA graphs."""
