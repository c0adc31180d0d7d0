"""Tells one selection of data from another, wherever and however its files are kept.

Saved runs, sampler states and positions hold these, so they stay the same in every release.
"""

import hashlib
import json

import numpy as np

from offline_replay.dataset.added_columns import added_columns
from offline_replay.dataset.corpus import Corpus
from offline_replay.dataset.episode_table import EpisodeTable


def fingerprint(corpus: Corpus, table: EpisodeTable) -> str:
    used = (corpus.checkpoints[file] for file in np.unique(table.file).tolist())
    content = [(checkpoint.identity, added_columns(checkpoint)) for checkpoint in used]
    text = json.dumps([_of_episodes(corpus, table), content], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def has_fingerprint(corpus: Corpus, table: EpisodeTable, saved: str) -> bool:
    """Version 0.1 saved a fingerprint of the episodes' places, lengths and returns alone."""
    return saved == _of_episodes(corpus, table) or saved == fingerprint(corpus, table)


def _of_episodes(corpus: Corpus, table: EpisodeTable) -> str:
    digest = hashlib.sha256()
    for column in (corpus.rows, table.file, table.start, table.length):
        digest.update(column.astype("<i8").tobytes())
    digest.update(np.nan_to_num(table.reward_sum).astype("<f4").tobytes())
    return digest.hexdigest()[:16]
