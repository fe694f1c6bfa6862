"""The write path: finding files, extracting their features in parallel and committing them."""
