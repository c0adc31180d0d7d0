"""Our batches as Dopamine, PyTorch and tf.data want them."""
