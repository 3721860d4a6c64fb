"""Replays a language model's own `forward`, one token at a time, where no fusion plugin describes the model.

`decoder` serves the decode loop. It runs a `twin` of the model over a `cache` of fixed size, with a quicker
form of `attention`, once `trial` has shown that this computes what the model does.
"""
