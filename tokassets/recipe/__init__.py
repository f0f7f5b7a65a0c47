"""A recipe as a graph of stages, the runner that builds them, and the Python interface."""
