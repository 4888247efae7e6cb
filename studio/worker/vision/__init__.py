"""Images in rows: their pixels, the features that a tower makes of them, and their place in a pass."""
