"""Fuses a language model's step of one token, whose time goes into launching tiny kernels.

Such a step runs only to be captured, so it needs no program that outlives the call. Its Python code runs as
it is, while `deferring` holds small operations back. `rules` adds them to the `pending` chain, which becomes
one kernel as soon as anything else is to run. `step` sets that up, and joins layers that read one input.
"""
