"""The name by which models that release 0.1 pickled find their fused blocks. Only unpickling imports this."""

import importlib
import sys

sys.modules[f"{__name__}.blocks"] = importlib.import_module("qplug_fusion.unet")
