"""Grouping duplicate files, and verifying which of them are redundant."""
