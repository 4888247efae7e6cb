"""Base against tuned: the rows, the statistics and the words."""
