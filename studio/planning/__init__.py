"""Recipe, model shape, row lengths and hardware in; a plan out. Pure functions."""
