"""The information-bottleneck dendrogram (Goldberger, Gordon and Greenspan)."""
