"""The recipe as a graph of stages, and what is done with one: build, judge, verify, collect."""
