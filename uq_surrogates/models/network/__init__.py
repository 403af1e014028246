"""NestedGP: the network formulas of nested_gp.py, on emulators that need no settings."""
