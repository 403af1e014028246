"""TBCF: a tree-based composed function whose tree, ranks and degrees are found from the simulator.

`model` holds the class. It takes the slides' way (`fixed`) or grows a `network` (`nodes`, `probes`, `growth`) until
`validation` passes it, and `hybrid` then decides between that network and a Gaussian process.
"""
