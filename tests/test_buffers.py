from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from hdmv.buffers import block_buffer, release_buffers
from hdmv.io.direct import write_file
from hdmv.kernels.blas import one_blas_thread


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


def test_blas_is_serial_in_tasks_on_any_thread_and_restored_afterwards():
    def counts():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    with one_blas_thread():  # Loads every BLAS.
        pass
    limit = one_blas_thread()
    with threadpool_limits(2), ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as last:
        first.submit(limit.__enter__).result()
        assert first.submit(counts).result() == {1}
        last.submit(limit.__exit__).result()
        assert counts() == {2}
