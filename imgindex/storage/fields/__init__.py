"""The field index: the entries' field values, in columns that a filter scans with NumPy."""
