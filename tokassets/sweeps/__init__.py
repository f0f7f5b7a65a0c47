"""Sweeps: candidate mixtures, the runs that are trained on them, and the weights they point to."""
