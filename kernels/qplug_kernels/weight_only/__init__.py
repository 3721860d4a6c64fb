"""One family of kernels that multiply 16-bit inputs by stored weights, whatever the format of those.

A kind of levels from `levels.cuh` turns codes into the tensor cores' operands, in whose order the weights are
stored, and `scaling.cuh` has the kinds of scale. Up to 8 rows take `matvec.cu`, which applies the norm too.
More rows take a GEMM, whose tile `choice.py` picks. With 4-bit floats and IQ4's table, the integer
instructions that decode set the pace before the memory does.
"""
