"""Runs a chain's kernel."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from torch import Tensor

from qplug_kernels.chains.chain import Chain
from qplug_kernels.chains.source import block_threads, chain_spec
from qplug_kernels.runtime import Launch, PlanCache, load_kernel
from qplug_kernels.runtime.params import structure

_launches: PlanCache[Launch] = PlanCache()


def run_chain(chain: Chain, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Read the chain's inputs and write its outputs. Each tensor only says where its first element lies."""
    addresses, device = [tensor.data_ptr() for tensor in (*inputs, *outputs)], outputs[0].device
    if (launch := _launches.plans.get((chain, device))) is None:
        kernel = load_kernel(chain_spec(chain), device, shares=True)
        params = structure("ChainParams", [("tensors", ctypes.c_void_p * len(addresses))])
        launch = Launch(kernel, params, chain.blocks, block_threads(chain), overlap=True)
        _launches.add((chain, device), launch)
    launch.params.tensors[:] = addresses
    launch()
