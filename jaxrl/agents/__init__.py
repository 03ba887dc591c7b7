"""Learning algorithms, as pytrees of hyperparameters with pure methods."""
