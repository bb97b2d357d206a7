"""Embedding and retrieval metrics."""
