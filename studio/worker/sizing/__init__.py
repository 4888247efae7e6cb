"""Finding out how large a model is before its weights are here."""
