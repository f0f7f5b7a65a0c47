"""What every other package builds on: errors, retries, redaction, settings and randomness."""
