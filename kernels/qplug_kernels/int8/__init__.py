"""INT8 layers, dense or 2:4 sparse: their stored form, and the implementations that run it.

On a GPU a layer is a pass that rounds the input, and then a GEMM. With few or short rows the GEMM rounds the
input itself, and the few tokens of a decoding step take `matvec.cu`. An image has one scale, so `images.cu`
reads it twice, where Hopper's `held_images.cu` reads it once into shared memory. Without a bias or a
rotation the output equals the reference's bit for bit, and with one it can differ by one rounding.

Three things limit the speed. A scale needs its whole row, so rounding cannot overlap the GEMM, and takes
about a third of a layer whose K is four times its N. With 2:4 the activations are as large as before, so
the kernel waits for L2. A layer of a few microseconds is all latency, and rounding adds to it.
"""
