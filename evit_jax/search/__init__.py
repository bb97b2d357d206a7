"""The index and the server. Neither ever holds a key."""
