"""Changing keys, and checking, compacting, repairing and backing up an index."""
