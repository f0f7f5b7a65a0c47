"""Finds the files of a source, on disk, on object storage or on the Hub, and identifies them."""
