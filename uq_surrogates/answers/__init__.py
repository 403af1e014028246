"""Moments, Sobol indices, probabilities and the next runs, for any model that offers a `Surface`."""
