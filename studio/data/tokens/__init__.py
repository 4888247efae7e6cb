"""Examples become token ids with a loss mask."""
