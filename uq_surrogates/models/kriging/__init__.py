"""Gaussian processes that need no settings.

Each module builds on those before it: `bends` and `tails` reshape the inputs; `kernels`, and a tree's `leaves`; one
`process`; its `likelihood`; the `optimiser` of its hyperparameters; the `search` among models; a `fit` with calibrated
error bars; the `parts` of several outputs; the `regression` in physical units; and `gp`.
"""
