"""Finds benchmarks, or any one text, in shards, whatever the case, spacing and punctuation."""
