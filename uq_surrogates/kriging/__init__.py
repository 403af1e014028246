"""GP: kernels, one process, and the choice of its hyperparameters."""
