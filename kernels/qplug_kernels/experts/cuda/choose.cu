// Writes down each token's picks. A warp takes one token.
//
// Macros: WARPS, and those of picks.cuh.
#include "picks.cuh"

struct Params {
  Picks picks;
  int tokens;
};

extern "C" __global__ __launch_bounds__(32 * WARPS) void choose(const __grid_constant__ Params params) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int token = blockIdx.x * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (token >= params.tokens) return;
  const Pick pick = pick_of_lane(params.picks, token);
  if (const i64 index = i64(token) * PICKS + lane; lane < PICKS)
    params.picks.experts[index] = pick.expert, params.picks.weights[index] = pick.weight;
}
