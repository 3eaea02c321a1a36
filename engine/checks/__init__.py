"""Whether this device, these kernels and this precision give right answers."""
