// Prepares a prompt's heads, and puts as many of its last keys and values in the cache as that holds.
// The grid is [batch * tokens, runs of heads], where the heads of Q, K and V are counted through.
//
// Macros: BLOCK_THREADS, and those of heads.cuh.
#include "heads.cuh"

struct Params {
  Heads heads;
  Element* prepared;  // [batch * tokens, all heads, HEAD]
  int tokens;
};

extern "C" __global__ __launch_bounds__(BLOCK_THREADS) void store_prompt(const __grid_constant__ Params params) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const Heads& heads = params.heads;
  const int batch = blockIdx.x / params.tokens, slot = blockIdx.x % params.tokens;
  const int index = (blockIdx.y * BLOCK_THREADS + threadIdx.x) / HEAD_LANES, past_queries = index - heads.query_heads;
  const Role role = past_queries < 0 ? QUERY : past_queries < heads.kv_heads ? KEY : VALUE;
  const int head = role == QUERY ? index : past_queries % heads.kv_heads;
  const bool present = past_queries < 2 * heads.kv_heads;
  const HeadPart part = prepare_head(heads, role, projected(heads, role, blockIdx.x, head), batch, slot, present);
  if (!present) return;
  store_head(params.prepared + (i64(blockIdx.x) * (heads.query_heads + 2 * heads.kv_heads) + index) * HEAD, part);
  if (role != QUERY && slot + heads.capacity >= params.tokens)
    store_head(cached(heads, role, batch, head, slot % heads.capacity), part);
}
