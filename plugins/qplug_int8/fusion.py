"""Old pickles hold the name `qplug_int8.fusion.blocks` for fused blocks. Only unpickling imports this."""

import importlib
import sys

sys.modules[f"{__name__}.blocks"] = importlib.import_module("qplug_fusion.unet")
