"""`tokassets plan`: it samples the sources, runs the real filters, and estimates the rest."""
