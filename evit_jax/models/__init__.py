"""The encoders and the saved-model format."""
