"""Runs gfx942 machine code on the CPU, behind the real launch code of the Triton and HIP kernels.

It checks results, lane layouts, bounds, LDS races and `s_waitcnt`. It knows nothing of speed, caches, races between
workgroups or `s_nop` hazards. `core/` executes instructions, and the modules beside it load, decode and launch them.
"""
