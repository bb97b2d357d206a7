"""The feature store, the sampler and tf.data. Yields NumPy batches."""
