"""Holds the name by which models that were pickled whole with release 0.1 find their `int4` layers."""
