"""What the cipher hides and what it leaks."""
