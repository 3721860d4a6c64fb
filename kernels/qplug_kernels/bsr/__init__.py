"""Block-sparse linear layers: the packed weight, a reference, and tensor-core kernels for sm80 and up."""
