"""Ways to look at what was built: samples, the profile of a corpus, and the report of a run."""
