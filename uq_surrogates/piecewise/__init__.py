"""MEACD: local expansions, the search for elements, and the borders between them."""
