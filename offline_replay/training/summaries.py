"""TensorBoard scalars, through either of the two kinds of writer that Dopamine's agents make."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf


def write_scalars(writer: Any, scalars: Mapping[str, float], step: int) -> None:
    if hasattr(writer, "add_summary"):
        summary = tf.compat.v1.Summary
        values = [summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
        writer.add_summary(summary(value=values), step)
        writer.flush()
    elif writer is not None:
        with writer.as_default():
            for name, value in scalars.items():
                tf.summary.scalar(name, value, step=step)
        writer.flush()
