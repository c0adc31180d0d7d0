"""Our batches for PyTorch's DataLoader."""

from __future__ import annotations

from typing import Any

from offline_replay.errors import RowError
from offline_replay.sampling.source import BatchSource
from offline_replay.system.extras import import_extra


class TorchDataset:
    """Item i is the whole i-th batch of an epoch: use `DataLoader(it, batch_size=None)`.

    A batch depends only on the epoch and i, so any number of workers gives the same batches
    in the same order. `order` takes shuffle, seed, rank, world_size and drop_last.
    """

    def __init__(self, source: BatchSource, batch_size: int, **order: Any) -> None:
        torch = import_extra("torch", "torch")
        self._source, self._plan = source, source._plan(batch_size, **order)
        # In shared memory, so that set_epoch reaches persistent workers too.
        self._position = torch.zeros(2, dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Chooses the shuffle. To resume, `start` skips the batches already seen."""
        if epoch < 0 or not 0 <= start <= len(self._plan):
            raise RowError(
                f"There is no batch {start} of epoch {epoch}: each has {len(self._plan)}."
            )
        self._position[0], self._position[1] = epoch, start

    def __len__(self) -> int:
        return len(self._plan) - int(self._position[1])

    def __getitem__(self, number: int) -> Any:
        if not 0 <= number < len(self):
            raise RowError(f"There is no batch {number}: this epoch has {len(self):,}.")
        epoch, start = self._position.tolist()
        batch = self._source._batch(self._plan.ranks(epoch, start + number))
        return import_extra("torch.utils.data", "torch").default_convert(batch)
