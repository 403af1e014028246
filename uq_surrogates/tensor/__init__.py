"""TBCF: a network that grows until it validates."""
