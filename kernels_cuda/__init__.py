"""Hand-written CUDA for Hopper GPUs, compiled by NVRTC at first use."""
