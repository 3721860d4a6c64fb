"""From the text of a variant or a recipe to a loaded backend with checked options. Imports no torch."""
