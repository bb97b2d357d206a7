"""The authors' PyTorch checkpoints and feature files, in and out."""
