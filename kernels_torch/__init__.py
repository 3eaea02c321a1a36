"""Every op in plain torch: its definition, the reference for the other kernels, and the CPU path.

torch gives a row different bits in a different batch, so each op works one chunk at a time. A chunk's shape depends
only on its own segment.
"""
