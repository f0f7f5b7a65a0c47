"""Parallel work: the pools, the shuffle, and arrays that are too large for memory."""
