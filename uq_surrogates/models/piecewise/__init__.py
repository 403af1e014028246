"""MEACD: local expansions, the search for elements, and the borders and fronts between them."""
