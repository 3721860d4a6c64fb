"""The `float` backend: a control that shows what a dtype, a layout or compiling gives by itself."""
