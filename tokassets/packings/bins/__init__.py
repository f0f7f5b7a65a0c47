"""Bin packing of whole samples, planned on the histogram of their lengths."""
