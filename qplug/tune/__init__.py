"""`qplug tune`: chooses a variant for each layer within a quality limit."""
