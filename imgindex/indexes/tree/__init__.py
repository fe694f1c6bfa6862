"""Multi-branch cluster trees with running-average centroids (Bhatia)."""
