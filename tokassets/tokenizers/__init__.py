"""Frozen tokenizers, and the engines and chat templates that turn documents into ids."""
