"""Configures glibc's malloc to reuse each frame's scratch memory instead of returning it to the kernel."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
"""`mallopt` parameters, from glibc's malloc.h."""


def keep_scratch_memory(max_mib: int) -> None:
    """Keep up to `max_mib` of freed memory mapped, which avoids page faults when it is allocated again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, max_mib << 20)


def release_scratch_memory() -> None:
    """Return all freed memory to the operating system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
