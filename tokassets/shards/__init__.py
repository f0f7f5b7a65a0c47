"""Shards: a source under one tokenizer, as a file of bare ids for each of its pieces."""
