"""What is learned: the objectives, and the augmentations that any of them can use."""
