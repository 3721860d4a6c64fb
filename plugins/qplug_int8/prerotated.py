"""A layer whose inputs take a Hadamard rotation that the kernels lack, such as ComfyUI's of size 256."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch
from torch import Tensor

import qplug
from qplug_int8.layers import Int8Layer, Int8Linear

SIGNS = "rotation_signs"


class PrerotatedLinear(Int8Linear):
    """A product in torch rotates each block of B inputs, and the kernels get the result as plain inputs.

    rotation_signs: int8 [B, B]. The rotation is this over the square root of B.
    """

    rotation_signs: Tensor
    # Fused steps and grouped experts would read the inputs as they lie.
    fusable = False
    experts_runner = None

    def __init__(self, plain: Int8Layer, signs: Tensor) -> None:
        """`plain` has the codes, as a layer of rotated inputs. Raises `ValueError` if `signs` do not fit."""
        if not isinstance(plain, Int8Linear) or not _is_hadamard(signs) or plain.in_features % len(signs):
            raise ValueError(f'"{SIGNS}" must be an int8 Hadamard matrix whose size divides the inputs')
        super().__init__(plain, {**plain.state_dict(), SIGNS: signs})
        self.kernel = plain.kernel

    def dequantize(self) -> Tensor:
        return _rotated(super().dequantize(), self.rotation_signs.T)

    def dequantize_rows(self, rows: Tensor) -> Tensor:
        return _rotated(super().dequantize_rows(rows), self.rotation_signs.T)

    def export_codes(self) -> qplug.Codes:
        signs = self.rotation_signs.cpu()
        return replace(super().export_codes(), input_rotation=signs.float() * len(signs) ** -0.5)

    def build_runner(self) -> qplug.Runner:
        rotate = functools.partial(_rotated, signs=self.rotation_signs)
        return qplug.PreparingRunner(super().build_runner(), rotate, "inputs rotated in torch")

    def expert_matrix(self) -> None:
        return None


def _rotated(rows: Tensor, signs: Tensor) -> Tensor:
    rotation = signs.to(rows.dtype).mul_(len(signs) ** -0.5)
    rotated: Tensor = rows.reshape(-1, len(signs)) @ rotation
    return rotated.view(rows.shape)


def _is_hadamard(signs: Tensor) -> bool:
    if signs.dtype != torch.int8 or signs.ndim != 2 or not 0 < len(signs) == signs.shape[1]:
        return False
    products, identity = signs.float() @ signs.float().T, torch.eye(len(signs), device=signs.device)
    return bool((signs.abs() == 1).all()) and torch.equal(products, len(signs) * identity)
