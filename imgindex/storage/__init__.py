"""Segments, catalog and transactions: the only importer of h5py and lmdb."""
