"""Classic control, with the dynamics, limits and start distributions of Gymnasium's versions."""
