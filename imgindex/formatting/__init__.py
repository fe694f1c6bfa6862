"""Escaping and abbreviating text for display, shared by the front ends."""
