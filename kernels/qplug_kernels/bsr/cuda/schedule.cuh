// What both block-sparse kernels share: the schedule that `schedule.py` writes, and the layout of a tile.
//
// A tile of the output is TOKENS tokens by one group of ROWS block rows. It is computed in steps, one for each
// block column in which the group stores anything. A step fetches that column's activations once, for all of the
// group's blocks there.
//
// Macros: ELEMENT (Half or BFloat16), BLOCK, ROWS, TOKENS, STAGES.
#pragma once
#include "types.cuh"

using Element = ELEMENT;

// A stage of the pipeline is DEPTH input features deep. The swizzle spans at most 128 bytes, so a step with blocks
// of 128 takes two stages, one for each slice.
constexpr int DEPTH = BLOCK < 64 ? BLOCK : 64;
constexpr int SLICES = BLOCK / DEPTH;
constexpr int ROW_BYTES = DEPTH * sizeof(Element);

struct Schedule {
  const int* rows;          // [groups, ROWS]: block rows. A short group is filled with the row after the last.
  const int* first_blocks;  // [groups, ROWS]: where each of those rows starts in the values
  const int* step_offsets;  // [groups + 1]
  const u32* steps;         // block column << 16 | a bit for each row of the group that has a block there
  const float* bias;        // [groups, ROWS, BLOCK]
  int groups;
  int band;    // how many groups pass over all tokens together
  int panels;  // how many tiles there are along the tokens
};

DEVICE int step_column(u32 step) { return step >> 16; }
DEVICE u32 step_mask(u32 step) { return step & 0xffff; }

struct Tile {
  int group;
  int first_token;
};

// Neighbouring tiles share their tokens, so activations come from memory once for each band, while the band's
// weights stay in L2. The groups rotate from panel to panel, so that no fixed stride always meets the same ones.
DEVICE Tile locate_tile(const Schedule& schedule, u32 index) {
  const u32 band_tiles = schedule.band * schedule.panels;
  const u32 first_group = index / band_tiles * schedule.band;
  const u32 width = min(u32(schedule.band), schedule.groups - first_group);
  const u32 within = index % band_tiles, panel = within / width;
  return {int(first_group + (within + panel) % width), int(panel * TOKENS)};
}

// Where a byte of a tile with rows of ROW_BYTES lies once its 16-byte pieces are swizzled as TMA does it, which
// spreads any eight consecutive rows over all banks.
DEVICE u32 swizzled(int row, int byte) {
  const u32 offset = row * ROW_BYTES + byte;
  return offset ^ (offset >> 7 & (ROW_BYTES / 16 - 1)) << 4;
}

// Starts the sums of 16 tokens by one block row at its bias. Both kinds of matrix instruction give a lane two
// neighbouring features in every eight, for two tokens.
DEVICE void start_at_bias(float (&sums)[BLOCK / 2], const Schedule& schedule, int group, int row) {
  const float2* bias = reinterpret_cast<const float2*>(schedule.bias + (group * ROWS + row) * BLOCK);
#pragma unroll
  for (int eighth = 0; eighth < BLOCK / 8; eighth++) {
    const float2 pair = __ldg(bias + eighth * 4 + threadIdx.x % 4);
    sums[4 * eighth] = sums[4 * eighth + 2] = pair.x;
    sums[4 * eighth + 1] = sums[4 * eighth + 3] = pair.y;
  }
}
