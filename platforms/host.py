"""The process's own resources on the host: the memory that malloc keeps, and OpenMP's threads."""

import ctypes
import platform

M_TRIM_THRESHOLD = -1  # These two name settings of glibc's mallopt.
M_MMAP_THRESHOLD = -3
LARGEST_HEAP_BLOCK = 32 * 2**20  # glibc allows no more.
OMP_PAUSE_SOFT = 1


def return_freed_memory() -> None:
    """Trim glibc's heaps. glibc keeps what a thread has freed for that thread, so the threads' peaks would add up."""
    if _has_glibc():
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def reuse_large_blocks() -> None:
    """Have malloc keep one layer's freed activations for the next, which would otherwise fault every page in again.

    glibc raises these two thresholds to the same values by itself, but only once it has freed so large a block.
    """
    if _has_glibc():
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_HEAP_BLOCK)
        libc.mallopt(M_TRIM_THRESHOLD, 2 * LARGEST_HEAP_BLOCK)


def end_own_openmp_threads() -> None:
    """End the threads that help the calling one with torch's ops. They start again if it needs them.

    GNU OpenMP gives each calling thread its own. Once they outnumber the cores, even idle, all of them sleep between
    one kernel and the next instead of spinning, and are slow to wake. Before its version 9, it cannot end them.
    """
    if _has_glibc() and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(OMP_PAUSE_SOFT)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
