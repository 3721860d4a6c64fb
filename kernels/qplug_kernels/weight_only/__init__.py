"""One family of kernels that multiply 16-bit inputs by stored weights, whatever the format of those."""
