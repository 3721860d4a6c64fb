"""The families whose names in ComfyUI qplug knows, one in each file."""

from qplug_export.comfyui.families.flux import FLUX
from qplug_export.comfyui.families.flux2 import FLUX2
from qplug_export.comfyui.families.qwen_image import QWEN_IMAGE
from qplug_export.comfyui.families.wan import WAN
from qplug_export.comfyui.families.z_image import Z_IMAGE

FAMILIES = (FLUX, FLUX2, QWEN_IMAGE, Z_IMAGE, WAN)
LISTED = ", ".join(family.name for family in FAMILIES[:-1]) + f" and {FAMILIES[-1].name}"
