"""Our batches as a tf.data source."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from offline_replay.errors import require_positive
from offline_replay.sampling.source import BatchSource


def tf_dataset(
    source: BatchSource, batch_size: int, epochs: int | None = None, start: int = 0, **order: Any
) -> Any:
    """The batches of `source.batches`, from batch number `start` on.

    `order` takes shuffle, seed, rank, world_size and drop_last.
    """
    if epochs is not None:
        require_positive(epochs=epochs)
    plan = source._plan(batch_size, **order)

    def build(number: int) -> Any:
        return source._batch(plan.ranks(*divmod(int(number), len(plan))))

    example = build(0)
    arrays = tf.nest.flatten(example)

    def fetch(number: Any) -> Any:
        dtypes = [array.dtype for array in arrays]
        tensors = tf.numpy_function(lambda n: tf.nest.flatten(build(n)), [number], dtypes, False)
        for tensor, array in zip(tf.nest.flatten(tensors), arrays, strict=True):
            tensor.set_shape([batch_size if plan.drop_last else None, *array.shape[1:]])
        return tf.nest.pack_sequence_as(example, tf.nest.flatten(tensors))

    if epochs is None:
        return tf.data.Dataset.counter(start).map(fetch)
    return tf.data.Dataset.range(start, epochs * len(plan)).map(fetch)
