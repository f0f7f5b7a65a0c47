"""The store: its files, manifests, shards, annotations, references and leases."""
