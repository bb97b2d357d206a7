"""What the other packages share: errors, paths, safe outputs and workers. It imports none of them."""
