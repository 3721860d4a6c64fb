"""`qplug bench`: times variants over grids of single layers, and arranges the results."""
