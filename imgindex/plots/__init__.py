"""Visualizations of results. `figures` and `curves` need the `plot` extra, and the rest only Pillow."""
