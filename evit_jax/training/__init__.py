"""MoCo and ArcFace training."""
