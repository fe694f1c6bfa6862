"""The page size of row address tables. It is apart from `memory`, which is slow to import."""

PAGE_SHIFT = 8  # capacities are multiples of 256 rows, so a small table can turn a row into an address
