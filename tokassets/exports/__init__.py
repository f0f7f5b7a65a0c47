"""Exports: files for a trainer. It is the only stage that copies tokens."""
