"""Base against tuned: the rows, the measures, the statistics and the words."""
