"""Cost volumes in which each pixel has its own disparity hypotheses."""
