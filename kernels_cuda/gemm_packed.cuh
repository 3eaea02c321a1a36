// Packed weights, which each thread decodes into its own registers of the first operand. `PackedWeight` gives the
// layouts, and gemm_decode.cuh the arithmetic.

static_assert(SWAPPED, "only wgmma's first operand may be in registers");

constexpr int CHANNELS = 16 * SLICES;                 // of a stage
constexpr int CODE_PANELS = CHANNELS / 128;
constexpr int CODE_BITS = FORMAT == FP8 ? 8 : 4;
constexpr int CODE_BYTES = 128 * CODE_BITS / 8;       // of one column in a panel
constexpr int PARTS = CODE_BYTES / 32;                // A slice is one field of the 16 words of a part of a panel.
constexpr int SCALE_BITS = SCALE == FLOAT32 ? 32 : SCALE == FLOAT8_E4M3FN ? 8 : 16;

#include "gemm_decode.cuh"

// The scales or the zero points of a stage. Each group has a field of BITS bits.
template <int BITS, int WORDS> struct alignas(128) GroupFields {
    static constexpr u32 SPAN = GROUP_SIZE * (32 / BITS);  // A word covers this many channels.
    u32 words[WORDS][COLUMNS];

    INLINE void load(const TensorMap& map, int column, u32 step, Barrier& full) {
        load_box(words, map, make_int3(column, step * CHANNELS / SPAN, 0), full);
    }
    // Slices that must lie in one group give the same expression here, so the compiler merges their work.
    static INLINE u32 offset(u32 step, int slice) {
        constexpr int POWER_OF_TWO = GROUP_SIZE & -GROUP_SIZE;
        return step * CHANNELS % SPAN + 16 * slice / POWER_OF_TWO * POWER_OF_TWO;
    }
    INLINE u32 word(int column, u32 step, int slice) const {
        return words[WORDS == 1 ? 0 : offset(step, slice) / SPAN][column];
    }
    // Returns the slice's field in the lowest bits.
    static INLINE u32 field(u32 word, u32 step, int slice) {
        return word >> offset(step, slice) % SPAN / GROUP_SIZE * BITS;
    }
};
typedef GroupFields<SCALE_BITS, SCALE_WORDS> Scales;
typedef GroupFields<4, ZERO_POINT_WORDS> ZeroPoints;

struct WeightStage {
    char codes[CODE_PANELS * COLUMNS * CODE_BYTES];
    Scales scales;
    ZeroPoints zero_points;
    static constexpr int BYTES = sizeof(codes) + sizeof(Scales) + (HAS_ZERO_POINTS ? sizeof(ZeroPoints) : 0);

    INLINE void load(const WeightMaps& maps, int column, int step, Barrier& full) {
        stream_box(codes, maps.values, make_int3(0, column, step * CODE_PANELS), full);
        scales.load(maps.scales, column, step, full);
        if constexpr (HAS_ZERO_POINTS) zero_points.load(maps.zero_points, column, step, full);
    }
};

// Gives a warpgroup the weights' operand of each product. In each block, a thread has two columns that are 8 apart.
struct WeightReader {
    // BATCH slices are multiplied between two waits. The compiler holds up to five batches of 4 registers a slice.
    static constexpr int SPARE_REGISTERS = (CONSUMER_REGISTERS - 50) / BLOCKS - WIDTH / 2;
    static constexpr int BATCH = SPARE_REGISTERS >= 80 ? 4 : SPARE_REGISTERS >= 40 ? 2 : 1;
    // Four lanes have the same columns. NVFP4's scales take much work, so each lane finds a quarter of them.
    static constexpr int OWN_SLICES = SLICES / 4;

    int warp_column, step;
    Fragment codes[BLOCKS][CODE_PANELS][PARTS];
    u32 scales[2 * BLOCKS][SLICES], zero_points[2 * BLOCKS][SLICES];
    float own_scales[2 * BLOCKS][OWN_SLICES];
    Divisor global_scales[2 * BLOCKS];

    INLINE int column(int i) const { return warp_column + i / 2 * 64 + i % 2 * 8 + threadIdx.x % 32 / 4; }

    INLINE WeightReader(int column_in_tile, int tile_column, const float* all_global_scales, int columns) {
        warp_column = column_in_tile + threadIdx.x % 128 / 32 * 16;
#pragma unroll
        for (int i = 0; i < 2 * BLOCKS; ++i) {
            float value = FORMAT == NVFP4 ? all_global_scales[min(tile_column + column(i), columns - 1)] : 1.0f;
            global_scales[i] = {value, 1.0f / value};
        }
    }

    // Reads all that this thread needs of a stage.
    INLINE void open(const WeightStage& weights, int stage_step) {
        step = stage_step;
        int lane = threadIdx.x % 32;
#pragma unroll
        for (int i = 0; i < BLOCKS * CODE_PANELS * PARTS; ++i) {
            int part = i % PARTS;
            int panel = i / PARTS % CODE_PANELS;
            int block = i / PARTS / CODE_PANELS;
            int offset = (warp_column + lane % 16) * CODE_BYTES + part * 32 + lane / 16 * 16;
            int swizzled = offset ^ (offset >> 3 & CODE_BYTES - 16);
            int further = (panel * COLUMNS + 64 * block) * CODE_BYTES;
            codes[block][panel][part] = load_fragment(weights.codes + swizzled + further);
        }
#pragma unroll
        for (int i = 0; i < 2 * BLOCKS; ++i)
#pragma unroll
            for (int slice = 0; slice < SLICES; ++slice) {
                if constexpr (HAS_ZERO_POINTS) zero_points[i][slice] = weights.zero_points.word(column(i), step, slice);
                if constexpr (FORMAT != NVFP4) {
                    scales[i][slice] = weights.scales.word(column(i), step, slice);
                } else if (slice < OWN_SLICES) {
                    u32 own = threadIdx.x % 4 * OWN_SLICES + slice;
                    u32 field = Scales::field(weights.scales.word(column(i), step, own), step, own);
                    own_scales[i][slice] = global_scales[i].divide(scale_value(field)) * SCALE_FACTOR;
                }
            }
    }

    INLINE Fragment operand(int block, int slice) const {
        const Fragment& words = codes[block][slice / 8][slice % PARTS];
        int field = slice % 8 / PARTS;
        Fragment weights;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            int i = 2 * block + half;
            u32 zero_point = HAS_ZERO_POINTS ? ZeroPoints::field(zero_points[i][slice], step, slice) : SYMMETRIC_ZERO;
            float shared_scale;
            if constexpr (FORMAT == NVFP4)
                shared_scale = __shfl_sync(~0u, own_scales[i][slice % OWN_SLICES], slice / OWN_SLICES, 4);
#pragma unroll
            for (int pair = half; pair < 4; pair += 2) {
                if constexpr (FORMAT == NVFP4)
                    weights.pairs[pair] = scaled(code_values(words.pairs[pair], field, 0), shared_scale);
                else
                    weights.pairs[pair] =
                        decoded(words.pairs[pair], field, Scales::field(scales[i][slice], step, slice), zero_point);
                asm volatile("" : "+r"(weights.pairs[pair]));  // Otherwise it might be decoded after wgmma's fence.
            }
        }
        return weights;
    }
};
