"""The tile shapes of both GEMM kernels, and what each needs. The sizes here mirror the CUDA sources'."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from qplug_kernels.int8.cuda.problem import VECTOR, Problem, RowShare
from qplug_kernels.runtime import KernelSpec, wgmma_function
from qplug_kernels.runtime.params import ceil_div, next_power_of_two

_SOURCES = Path(__file__).parent
TEAM_THREADS = 128
# More of a row in each thread's registers would spill.
_MAX_OWN_VECTORS = 12
# Blocks times tokens that leave registers for an addend, for GELU, or for sm80's dense operands.
_ROOMY_SUMS = 320
_SM90_MAX_STAGES = 24
# What consumer cards allow a block, less the kernel's static share.
SM80_SHARED_BYTES = 98 * 1024


def _own_share(problem: Problem, tile_tokens: int, threads: int) -> RowShare:
    """Spreads the rows of a tile so that the block takes as many at once as its registers hold."""
    rows_at_once = min(tile_tokens & -tile_tokens, next_power_of_two(problem.tokens), threads // 4)
    needed = next_power_of_two(ceil_div(problem.tap_features, VECTOR * _MAX_OWN_VECTORS))
    return RowShare.among(max(threads // rows_at_once, needed, problem.least_row_threads), problem.features)


def _epilogue_bytes(problem: Problem, blocks: int, tokens: int) -> int:
    channels = 64 * blocks // (2 if problem.gate else 1)
    return 2 * 16 * (channels + 8) * 2 + 64 * blocks * 8 + tokens * 4


@dataclass(frozen=True)
class Sm90Tile:
    """Each of two teams holds `blocks` of 64 weight rows by `tokens`. See `gemm_sm90.cu`.

    cluster: tiles along the channels and along the tokens.
    own_codes: the kernel quantizes its input itself.
    """

    blocks: int
    tokens: int
    alternating: bool
    cluster: tuple[int, int] = (1, 1)
    own_codes: bool = False

    @property
    def rows(self) -> int:
        return 64 * self.blocks * (1 if self.alternating else 2)

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def threads(self) -> int:
        needs_traded_registers = self.blocks * self.tokens > 192 or self.own_codes
        return 2 * TEAM_THREADS + (TEAM_THREADS if needs_traded_registers else 32)

    @property
    def quantizing_threads(self) -> int:
        return 2 * TEAM_THREADS

    def own_share(self, problem: Problem) -> RowShare | None:
        return _own_share(problem, self.tokens, self.quantizing_threads) if self.own_codes else None

    def counts(self, problem: Problem) -> tuple[int, int]:
        """Clusters' worth of tiles, along the channels and along the tokens."""
        channel_tiles = problem.channel_tiles(self.rows)
        return ceil_div(channel_tiles, self.cluster[0]), ceil_div(
            problem.tokens, self.tokens * self.cluster[1]
        )

    def clusters(self, problem: Problem, multiprocessors: int) -> int:
        """How many clusters to launch. With `own_codes`, a block must meet only one tile of tokens."""
        channel_tiles, token_tiles = self.counts(problem)
        if self.own_codes:
            tiles_each = ceil_div(channel_tiles, max(1, multiprocessors // token_tiles))
            return token_tiles * ceil_div(channel_tiles, tiles_each)
        return min(channel_tiles * token_tiles, multiprocessors // self.cluster_size)

    def depth(self, problem: Problem) -> int:
        """The stages that one tile goes through."""
        return problem.taps * ceil_div(problem.tap_features, 128)

    def stage_bytes(self, problem: Problem) -> int:
        return self.rows * (80 if problem.sparse else 128) + (0 if self.own_codes else self.tokens * 128)

    def fixed_bytes(self, problem: Problem) -> int:
        """Shared memory besides the stages."""
        own_codes = self.depth(problem) * self.tokens * 128 if self.own_codes else 0
        epilogues = 2 * _epilogue_bytes(problem, self.blocks, self.tokens)
        return own_codes + epilogues + self.tokens * 4 + 32 + 16 * _SM90_MAX_STAGES

    def most_stages(self, problem: Problem, shared_bytes: int) -> int:
        return min(_SM90_MAX_STAGES, (shared_bytes - self.fixed_bytes(problem)) // self.stage_bytes(problem))

    def fits(self, problem: Problem, shared_bytes: int) -> bool:
        share = self.own_share(problem)
        if share and (problem.pixels or problem.rounded or share.threads > 2 * TEAM_THREADS):
            return False
        if (problem.addend or problem.gate) and self.blocks * self.tokens > _ROOMY_SUMS:
            return False
        return self.most_stages(problem, shared_bytes) >= 3 and not (problem.gate and self.blocks % 2)

    def spec(self, problem: Problem) -> KernelSpec:
        return KernelSpec.of(
            _SOURCES / "gemm_sm90.cu",
            "gemm_sm90",
            wgmma_function("multiply", self.tokens, "s8", problem.sparse),
            BLOCKS=self.blocks,
            TEAM_TOKENS=self.tokens,
            ALTERNATING=self.alternating,
            CLUSTER_CHANNELS=self.cluster[0],
            CLUSTER_TOKENS=self.cluster[1],
            BLOCK_THREADS=self.threads,
            **problem.gemm_macros(self.own_share(problem)),
        )


@dataclass(frozen=True)
class Sm80Tile:
    """Each of `teams` holds `blocks` of 64 weight rows by `team_tokens`. See `gemm_sm80.cu`.

    depth: slices of 64 features in a stage.
    own_codes: the kernel quantizes its input itself.
    """

    blocks: int
    team_tokens: int
    teams: int
    depth: int = 1
    own_codes: bool = False

    @property
    def rows(self) -> int:
        return 64 * self.blocks

    @property
    def tokens(self) -> int:
        return self.teams * self.team_tokens

    @property
    def threads(self) -> int:
        return self.teams * TEAM_THREADS

    quantizing_threads = threads

    def own_share(self, problem: Problem) -> RowShare | None:
        return _own_share(problem, self.tokens, self.threads) if self.own_codes else None

    def counts(self, problem: Problem) -> tuple[int, int]:
        """Tiles along the channels and along the tokens."""
        channel_tiles = problem.channel_tiles(self.rows)
        return channel_tiles, ceil_div(problem.tokens, self.tokens)

    def stage_bytes(self, problem: Problem) -> int:
        codes = 0 if self.own_codes else self.tokens * 64
        return self.depth * (self.rows * (40 if problem.sparse else 64) + codes + 64)

    def fixed_bytes(self, problem: Problem) -> int:
        return self.tokens * problem.tap_features if self.own_codes else 0

    def stages(self, problem: Problem) -> int:
        return min(4, (SM80_SHARED_BYTES - self.fixed_bytes(problem)) // self.stage_bytes(problem))

    def shared_bytes(self, problem: Problem) -> int:
        return self.stages(problem) * self.stage_bytes(problem) + self.fixed_bytes(problem)

    def fits(self, problem: Problem) -> bool:
        share = self.own_share(problem)
        if share and (problem.pixels or problem.rounded or share.threads > self.threads):
            return False
        if (problem.addend or not problem.sparse) and self.blocks * self.team_tokens > _ROOMY_SUMS:
            return False
        return self.stages(problem) >= 3 and not (problem.gate and self.blocks % 2)

    def spec(self, problem: Problem) -> KernelSpec:
        return KernelSpec.of(
            _SOURCES / "gemm_sm80.cu",
            "gemm_sm80",
            generated="",
            BLOCKS=self.blocks,
            TEAM_TOKENS=self.team_tokens,
            TEAMS=self.teams,
            STAGES=self.stages(problem),
            DEPTH=self.depth,
            **problem.gemm_macros(self.own_share(problem)),
        )


Tile = Sm90Tile | Sm80Tile

SM90_TILES = (
    *(Sm90Tile(1, tokens, alternating=True) for tokens in (16, 32, 48, 64, 96, 128, 256)),
    *(Sm90Tile(1, tokens, alternating=False) for tokens in (32, 128, 160, 256)),
    *(Sm90Tile(2, tokens, alternating) for tokens in (160, 192) for alternating in (True, False)),
    *(Sm90Tile(2, tokens, alternating=True, cluster=(2, 1)) for tokens in (128, 160, 192)),
    Sm90Tile(2, 192, alternating=True, cluster=(1, 2)),
    Sm90Tile(2, 160, alternating=False, cluster=(1, 2)),
    Sm90Tile(2, 192, alternating=False, cluster=(2, 1)),
    Sm90Tile(1, 256, alternating=False, cluster=(2, 1)),
    *(Sm90Tile(1, tokens, alternating=True, own_codes=True) for tokens in (8, 16, 32, 192)),
    Sm90Tile(2, 96, alternating=True, own_codes=True),
)
# A gate needs two blocks, which few tokens have no other use for.
SM90_GATED_TILES = (
    *(Sm90Tile(2, tokens, alternating=True) for tokens in (16, 32, 64)),
    Sm90Tile(2, 8, alternating=True, own_codes=True),
)

SM80_TILES = (
    *(Sm80Tile(4, tokens, teams=2) for tokens in (48, 80, 96)),
    Sm80Tile(4, 64, teams=1),
    Sm80Tile(2, 64, teams=1, depth=2),
    Sm80Tile(1, 32, teams=1, depth=2),
    Sm80Tile(1, 16, teams=1, depth=4),
    Sm80Tile(1, 8, teams=1, depth=4, own_codes=True),
)


SM80_GATED_TILES = (Sm80Tile(2, 16, teams=1, depth=2), Sm80Tile(2, 8, teams=1, depth=2, own_codes=True))
