"""What every reader of tokens shares: spans, the one gather, streams and data sets."""
