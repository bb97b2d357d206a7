"""Search photos that stay encrypted."""
