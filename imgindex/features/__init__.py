"""Pure functions of pixels, and the record that holds their results. Nothing here uses an index."""
