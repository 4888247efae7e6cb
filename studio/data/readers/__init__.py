"""One reader for each format. Each gives rows with their numbers, or the reason a row cannot be read."""
