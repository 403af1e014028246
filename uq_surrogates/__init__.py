"""The estimators that need no settings. Import them from `meacd`, `nested_gp` and `tbcf`: this layout may change."""
