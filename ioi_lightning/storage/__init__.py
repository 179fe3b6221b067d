"""Everything on disk: the cache, hub downloads, exports, checkpoints, versioned records and their migrations."""
