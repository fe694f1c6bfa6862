"""Full-size pixel comparison, which decides whether one image is derived from another."""
