"""qplug's GPU and CPU kernels, each with a plain-torch reference. Usable without qplug itself."""
