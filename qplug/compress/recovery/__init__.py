"""`recover=STEPS`: distils a compressed model from the float one, with its pattern and format held."""
