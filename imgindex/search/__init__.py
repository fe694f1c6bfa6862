"""The read path: queries, duplicates, browsing and thumbnails."""
