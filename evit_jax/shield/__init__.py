"""Protection for exported embeddings."""
