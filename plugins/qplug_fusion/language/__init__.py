"""The decode loop's language models. A family says which modules are which parts, and the parts run them."""
