"""Packings: a mixture's documents as blocks, each a row of spans."""
