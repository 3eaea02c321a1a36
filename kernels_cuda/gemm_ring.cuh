// The GEMM's ring of shared-memory stages, the order of its tiles, and the two threads that fill the ring.

constexpr int PANEL = 128;                    // bytes of K in a row of a swizzled operand
constexpr int DEPTH = 32;                     // bytes of K in a wgmma
constexpr int SLICES = PANELS * 4;            // A stage has this many slices of K, each for one wgmma.
constexpr int CONSUMERS = GROUPS * 128;
constexpr int THREADS = CONSUMERS + 128;
constexpr int CLUSTER = SHARERS * SPLIT;
// Up to this many row tiles run side by side. They share weights in L2, where their own x must fit.
constexpr int BAND = FORMAT == INT8 || ROWS <= 128 ? 16 : (2048 + ROWS - 1) / ROWS;

// The producer warpgroup hands its registers to the consumers. A single consumer warpgroup has enough without them.
constexpr int PRODUCER_REGISTERS = GROUPS == 2 ? 40 : 32;
constexpr int CONSUMER_REGISTERS = GROUPS == 3 ? 160 : 232;

// A warpgroup takes BLOCKS blocks of 64 rows of wgmma's first operand, and all WIDTH rows of its second.
constexpr int WIDTH = SWAPPED ? ROWS : COLUMNS;
constexpr int GROUP_ROWS = SWAPPED ? ROWS : BLOCKS * 64;
constexpr int GROUP_COLUMNS = SWAPPED ? BLOCKS * 64 : COLUMNS;
constexpr int SQUARES = WIDTH / 16;           // In each block, a warp has this many squares of 16 by 16 sums.

// Describes a slice of an operand to wgmma, from row `first + further` on. A constant `further` costs nothing.
template <int HEIGHT>
INLINE u64 slice_of(const char (&panels)[PANELS][HEIGHT][PANEL], int first, int further, int slice) {
    int bytes = (slice * DEPTH / PANEL * HEIGHT + further) * PANEL + slice * DEPTH % PANEL;
    return wgmma_descriptor(panels[0][first]) + bytes / 16;
}

struct WeightMaps { const TensorMap &values, &scales, &zero_points; };

#if PACKED
#include "gemm_packed.cuh"
#else
#include "gemm_plain.cuh"
#endif

struct alignas(1024) Stage {
    char x[PANELS][ROWS][PANEL];
    WeightStage weight;
};

struct Shared {
    union {
        Stage stages[STAGES];
        int4 inbox[SPLIT > 1 ? (SQUARES + 1) / 2 : 1][BLOCKS][2][CONSUMERS];
    };
    float2 row_scales[GROUPS][GROUP_ROWS / 2];
    float2 column_values[GROUPS][GROUP_COLUMNS / 2];
    Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch reserves too little shared memory");

// Says which tiles this block computes, and which steps of K. A step is one stage.
struct TileSchedule {
    int rank, row_tiles, column_tiles, tiles, stride, height, first_step, steps;

    INLINE TileSchedule(int rows, int columns, int all_steps) {
        rank = blockIdx.x % CLUSTER;
        row_tiles = (rows + ROWS - 1) / ROWS;
        column_tiles = (columns + SHARERS * COLUMNS - 1) / (SHARERS * COLUMNS);
        tiles = row_tiles * column_tiles;
        // No more clusters work than it takes to finish in as few waves. That leaves SMs for a kernel beside this one.
        int waves = (max(tiles, 1) - 1) / (int)(gridDim.x / CLUSTER) + 1;
        stride = (tiles + waves - 1) / waves;
        // Swapped tiles share the live rows evenly, so that none of them multiplies much padding.
        height = SWAPPED ? ((rows - 1) / max(row_tiles, 1) / WIDTH_STEP + 1) * WIDTH_STEP : ROWS;
        first_step = all_steps * (rank % SPLIT) / SPLIT;
        steps = all_steps * (rank % SPLIT + 1) / SPLIT - first_step;
    }
    INLINE int first() const { return blockIdx.x / CLUSTER < stride ? blockIdx.x / CLUSTER : tiles; }
    INLINE int next(int tile) const { return tile + stride; }
    INLINE bool has(int tile) const { return tile < tiles; }

    INLINE int2 corner(int tile) const {  // Returns the tile's first row and first column.
        int top = tile / (BAND * column_tiles) * BAND;
        int within = tile % (BAND * column_tiles);
        int band = min(BAND, row_tiles - top);
        return make_int2((top + within % band) * height, (within / band * SHARERS + rank % SHARERS) * COLUMNS);
    }
};

// Calls `load` for each step of each tile, as soon as its stage is empty. The loads must bring `bytes` in all.
template <typename Load> INLINE void fill_ring(Shared& shared, const TileSchedule& schedule, int bytes, Load load) {
    Ring ring;
    for (int tile = schedule.first(); schedule.has(tile); tile = schedule.next(tile)) {
        int2 corner = schedule.corner(tile);
#pragma unroll 1
        for (int step = 0; step < schedule.steps; ++step, ring.advance()) {
            shared.empty[ring.stage].wait(ring.phase ^ 1);
            shared.full[ring.stage].arrive_expecting(bytes);
            load(shared.stages[ring.stage], corner, schedule.first_step + step, shared.full[ring.stage]);
        }
    }
}

// Weights do not depend on the previous kernel, so this fills the ring with them while that is still running.
INLINE void load_weights(Shared& shared, const WeightMaps& maps, const TileSchedule& schedule) {
    fill_ring(shared, schedule, WeightStage::BYTES, [&](Stage& stage, int2 corner, int step, Barrier& full) {
        stage.weight.load(maps, corner.y, step, full);
    });
}

INLINE void load_x(Shared& shared, const TensorMap& x, const TileSchedule& schedule) {
    prefetch_map(x);
    wait_for_previous_kernel();
    fill_ring(shared, schedule, sizeof(Stage::x), [&](Stage& stage, int2 corner, int step, Barrier& full) {
        if constexpr (SHARERS == 1) {
            load_box(stage.x, x, make_int3(0, corner.x, step * PANELS), full);
        } else {  // Each block loads half of the stage's panels, or half of the rows of its only panel.
            int panel = schedule.rank * (PANELS / 2);
            int row = PANELS == 1 ? schedule.rank * (ROWS / 2) : 0;
            load_box_multicast(stage.x[panel][row], x, make_int3(0, corner.x + row, step * PANELS + panel), full);
        }
    });
}
