"""Hand-written HIP for gfx942: the GEMMs and the quantising row kernels. hiprtc compiles each at its first use."""
