"""The block-sparse product in plain torch: the reference, and torch's own BSR path as a peer."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from qplug_kernels.bsr.weight import BsrWeight

# Tokens and blocks go in chunks, so that the gathered activations and their products stay in a CPU's cache.
_CHUNK_TOKENS = 128
_CPU_CHUNK_ELEMENTS = 1 << 17
_GPU_CHUNK_ELEMENTS = 1 << 24


def reference_linear(input: Tensor, weight: BsrWeight, bias: Tensor | None = None) -> Tensor:
    """[..., K] -> [..., N] in the input's dtype, from the stored blocks alone, with FP32 sums."""
    (out_features, in_features), block = weight.shape, weight.block
    row_count, column_count = weight.grid
    tokens = input.reshape(-1, in_features)
    output = input.new_empty(len(tokens), out_features)
    rows, values = weight.row_indices(), weight.values.float()
    elements = _CPU_CHUNK_ELEMENTS if input.is_cpu else _GPU_CHUNK_ELEMENTS
    for chunk, destination in zip(tokens.split(_CHUNK_TOKENS), output.split(_CHUNK_TOKENS), strict=True):
        padded = functional.pad(chunk.float(), (0, -in_features % block))
        by_column = padded.view(len(chunk), column_count, block).transpose(0, 1).contiguous()
        sums = by_column.new_zeros(row_count, len(chunk), block)
        step = elements // (max(len(chunk), 1) * block)
        for first in range(0, len(values), step):
            blocks = slice(first, first + step)
            products = by_column.index_select(0, weight.col_indices[blocks]) @ values[blocks].mT
            if sums.is_cuda:
                # There `index_add_` adds in an order that changes from call to call.
                sums.index_put_((rows[blocks],), products, accumulate=True)
            else:
                sums.index_add_(0, rows[blocks], products)
        result = sums.transpose(0, 1).flatten(1)[:, :out_features]
        destination.copy_(result if bias is None else result + bias)
    return output.view(*input.shape[:-1], out_features)


def torch_linear(input: Tensor, sparse: Tensor, bias: Tensor | None, out_features: int) -> Tensor:
    """[..., K] -> [..., N] by `F.linear`, with the result of `BsrWeight.to_torch`. All have one dtype."""
    tokens = input.reshape(-1, input.shape[-1])
    count, block = len(tokens), sparse.values().shape[-1]
    # torch runs its Triton kernel only on whole blocks of tokens, and is far slower without it.
    if count % block or sparse.shape != (out_features, tokens.shape[1]):
        tokens = functional.pad(tokens, (0, sparse.shape[1] - tokens.shape[1], 0, -count % block))
        bias = None if bias is None else functional.pad(bias, (0, sparse.shape[0] - out_features))
        output = functional.linear(tokens, sparse, bias)[:count, :out_features].contiguous()
    else:
        output = functional.linear(tokens, sparse, bias)
    return output.reshape(*input.shape[:-1], out_features)
