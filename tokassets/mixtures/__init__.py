"""Mixtures: which documents, in what order, as an index over the shards."""
