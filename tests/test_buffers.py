import numpy as np
import pytest

from hdmv.buffers import block_buffer, release_buffers
from hdmv.io.direct import write_file


def test_memory_is_used_again_only_once_no_view_is_left():
    release_buffers()
    first = block_buffer((1000, 500), np.float32)
    address, view = first.ctypes.data, first[10:].T[::2]
    del first
    second = block_buffer((1000, 500), np.float32)
    assert not np.shares_memory(second, view)
    del view
    assert block_buffer((500, 500), np.float64).ctypes.data == address


@pytest.mark.parametrize("size", [3, 2**20, 2**20 + 77])
@pytest.mark.parametrize("skip", [0, 1])
def test_a_file_holds_exactly_the_bytes_of_its_block(tmp_path, rng, size, skip):
    values = block_buffer((size + skip,), np.float64)[skip:]
    values[:] = rng.random(size)
    (tmp_path / "chunk").write_bytes(bytes(2**24))
    write_file(tmp_path / "chunk", values)
    assert (tmp_path / "chunk").read_bytes() == values.tobytes()
