"""Everything that touches a key."""
