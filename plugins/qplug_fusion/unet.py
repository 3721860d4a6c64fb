"""Old pickles hold these names for fused blocks. Only unpickling imports this."""

from diffusers.models import attention, resnet
from diffusers.models.transformers import transformer_2d

from qplug_fusion.traced.classes import TracedBlock

ResnetBlock2D = TracedBlock._mixed_class(resnet.ResnetBlock2D)
BasicTransformerBlock = TracedBlock._mixed_class(attention.BasicTransformerBlock)
Transformer2DModel = TracedBlock._mixed_class(transformer_2d.Transformer2DModel)
