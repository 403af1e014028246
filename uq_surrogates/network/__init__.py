"""NestedGP: the wiring of codes, their runs, and the designs that add to them."""
