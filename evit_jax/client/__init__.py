"""The user's side of a search: encrypting queries, uploading, decrypting results."""
