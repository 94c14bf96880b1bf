"""What the tests of regions share."""

import ctypes
import mmap

import numpy as np

from tests.support.consumer import PATIENT

PAGE = 4096
WORDS_PER_PAGE = PAGE // 8


def open_region(client, pages, local_pages, **options):
    defaults = {"durability": "ec:2+1", "spill": "none", "timeout": PATIENT}
    return client.region(pages * PAGE, local=local_pages * PAGE, **defaults | options)


def words(region):
    return np.frombuffer(region.buffer, np.uint64)


def fill(region, seed=0):
    """Write bytes that do not compress, and return a copy of them in plain memory."""
    array = words(region)
    array[:] = plain = np.random.default_rng(seed).integers(2**64, size=len(array), dtype=np.uint64)
    return plain


def resident_pages(array):
    """As the kernel has it. Exact only while no page is on its way in."""
    flags = (ctypes.c_ubyte * -(-array.nbytes // mmap.PAGESIZE))()
    start, length = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
    assert ctypes.CDLL(None).mincore(start, length, flags) == 0
    return sum(flag & 1 for flag in flags)
