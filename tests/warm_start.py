"""Loaded once by the process that the crash tests fork from, so that each fork starts at once."""

import dask.array as da
import numpy as np

import hdmv

da.from_array(hdmv.whiten(np.eye(9, 6), model=hdmv.Whitening()))
