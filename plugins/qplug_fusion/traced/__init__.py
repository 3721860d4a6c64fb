"""Fuses any block, from a record of what its own `forward` does.

`recorder` notes a call's operations in a `graph`, and `images` makes its images channels-last. `prologues`
and `epilogues` move what comes before and after a product into it, `lowering` turns the arithmetic between
products into formulas, some of which `attention` takes on, and `schedule` orders all that as `steps`.
`block` decides on each call whether those steps still stand for the `forward`.
"""
