"""Secondary indexes, which are derived from the rows, and the editor that updates them in each commit."""
