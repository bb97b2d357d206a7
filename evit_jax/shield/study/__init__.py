"""The paper's comparison of protections, and what it measures."""
