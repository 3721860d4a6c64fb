// Prepares a prompt's queries in place, and puts its keys and values in the cache from slot 0 on.
// The grid is [batch * tokens, runs of heads], where the heads of Q, K and V are counted through.
//
// Macros: BLOCK_THREADS, and those of heads.cuh.
#include "heads.cuh"

struct Params {
  Heads heads;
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
  Element* const source = projected(heads, role, blockIdx.x, head);
  const Vector<Element> part = prepare_head(heads, role, source, batch, slot, present);
  if (present) store_head(role == QUERY ? source : cached(heads, role, batch, head, slot), part);
}
