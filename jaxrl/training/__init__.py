"""Training: the loop, its distribution over hardware, its checkpoints and its results."""
