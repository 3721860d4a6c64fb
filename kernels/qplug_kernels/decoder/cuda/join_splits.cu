// Joins the splits of attend.cu where its last block would take many rounds over them. A block takes one query head,
// and a thread four of its features. Blocks past the batch only hold their places.
//
// Macros: those of splits.cuh.
#include "splits.cuh"

extern "C" __global__ __launch_bounds__(HEAD / 4) void join_splits(const __grid_constant__ Params params) {
  allow_next_kernel();
  const Heads& heads = params.heads;
  const int batch = blockIdx.x / heads.query_heads, head = blockIdx.x % heads.query_heads, column = 4 * threadIdx.x;
  const int splits = batch < params.batch ? Splits(params, batch).count : 0;
  wait_for_previous_kernel();
  // A lone split has written the output itself.
  if (splits <= 1) return;
  const int run = (batch * heads.kv_heads + head / GROUP) * RUNS + head % GROUP / QUERIES;
  const Partial* const first = params.partials + i64(run) * params.splits * QUERIES + head % GROUP % QUERIES;
  const Piece piece = joined<16>(splits, column, [&](int i) -> const Partial& { return first[i * QUERIES]; });
  write_piece(params, batch, head, column, piece, projected(heads, QUERY, batch, head) + HEAD);
}
