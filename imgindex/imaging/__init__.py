"""From bytes to pixels and file metadata."""
