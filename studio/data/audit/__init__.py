"""What a model will learn from a dataset, and what is left out."""
