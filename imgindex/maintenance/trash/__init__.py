"""Moving redundant files to a trash directory. No other package changes the user's files."""
