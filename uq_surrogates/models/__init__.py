"""The models: `kriging`, `piecewise`, `tensor`, a `network` of models, and the `choice` between the first two."""
