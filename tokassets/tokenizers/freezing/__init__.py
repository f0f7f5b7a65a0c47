"""Turns a tokenizer as it was published into the files that the store keeps."""
