import numpy as np
import torch

from offline_replay.storage.batch_memory import allocate

SIZE = 3 << 20


def test_memory_is_reused_only_after_its_last_view_is_gone():
    holders = [lambda a: a[5:9].view(np.int8).reshape(2, 2), memoryview, torch.from_numpy]
    for hold in holders:
        array = allocate(SIZE)
        address, holder = array.ctypes.data, hold(array)
        del array
        other = allocate(SIZE)
        assert other.ctypes.data != address
        del holder
        assert allocate(SIZE).ctypes.data == address


def test_a_spare_of_another_size_is_not_used():
    allocate(SIZE)
    array = allocate(SIZE - 1)
    assert len(array) == SIZE - 1 and array.flags.writeable and array.ctypes.data % 64 == 0
