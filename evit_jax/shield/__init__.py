"""Protection for exported embeddings: compression, CKKS encryption, hashing, and encrypted search.

The owner calls `keys.generate_keys`, `enrolment.enroll`, `queries.encrypt_queries` and `scores.reveal`.
The host calls `matching.match`, which imports nothing that can read a secret.
"""
