"""The bases and wrappers that make a compressed layer a drop-in for the float one."""
