"""Grouped products for a block of experts, with the picks left on the GPU.

`bands.cuh` has a class for each way to store a weight. Up to 8 tokens that seldom share an expert take two
launches of `by_token.cu`, which also apply the norm, choose the experts and add up their outputs. For more,
`choose.cu` and `sort.cu` put the picks into groups, `by_expert.cu` runs twice, and `combine.cu` adds up.

Sums are added in a fixed order and with no atomics, so a call always gives the same bits. A shared expert of
the same size as the others is one more pick. FP8 experts multiply in 16 bits, after their inputs have been
rounded to FP8. A few dozen picks are too few to hide a kernel's start and end, so they do not reach the
memory's speed.
"""
