// The int8 GEMM. One thread feeds a ring of shared-memory stages by TMA, and GROUPS warpgroups multiply them by wgmma.
//
// gemm.py defines the tile (GROUPS, BLOCKS, COLUMNS, STAGES), the EPILOGUE, x's PLANES, `multiply`, and how blocks pair up:
//   SHARERS = 2  They take neighbouring columns. Each loads half of their rows of x, for both.
//   SPLIT = 2    They take one tile, and half of K each. They add their int32 sums, which is exact.

#include "hopper.cuh"
#include "tile.cuh"

constexpr int PANEL = 128;                    // bytes of K in a stage
constexpr int DEPTH = 32;                     // bytes of K in a wgmma
constexpr int ROWS = GROUPS * BLOCKS * 64;    // a warpgroup has BLOCKS blocks of 64 rows
constexpr int MULTIPLIERS = GROUPS * 128, THREADS = MULTIPLIERS + 128;
constexpr int CLUSTER = SHARERS * SPLIT;
constexpr int STRIPS = COLUMNS / 16;          // a thread has 8 sums of each strip of 16 columns, in each block
constexpr int BAND = 16;                      // most row tiles that run side by side, to share weight tiles in L2

// The loading warpgroup hands its registers to the others. With one other there are enough as it is.
constexpr int LOADER_REGISTERS = GROUPS == 2 ? 40 : 24;
constexpr int MULTIPLIER_REGISTERS = (65536 / THREADS / 8 * 8 * (GROUPS + 1) - LOADER_REGISTERS) / GROUPS / 8 * 8;

struct Stage { char x[ROWS][PANEL], weight[COLUMNS][PANEL]; };

struct Shared {
    union {
        Stage stages[STAGES];
        int4 inbox[(STRIPS + 1) / 2][BLOCKS][2][MULTIPLIERS];
    };
    float scales[GROUPS][COLUMNS];
    Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch reserves too little shared memory");

struct Ring {
    int stage = 0, phase = 0;
    INLINE void advance() { if (++stage == STAGES) stage = 0, phase ^= 1; }
};

// This block's share of the product. A cluster takes every few tiles in turn.
struct Work {
    int rank, row_tiles, column_tiles, first_step, steps;

    INLINE Work(int rows, int columns, int panels) {
        rank = blockIdx.x % CLUSTER;
        row_tiles = (rows + ROWS - 1) / ROWS;
        column_tiles = (columns + SHARERS * COLUMNS - 1) / (SHARERS * COLUMNS);
        first_step = panels * (rank % SPLIT) / SPLIT;
        steps = panels * (rank % SPLIT + 1) / SPLIT - first_step;
    }
    INLINE int first() const { return blockIdx.x / CLUSTER; }
    INLINE int next(int tile) const { return tile + gridDim.x / CLUSTER; }
    INLINE bool has(int tile) const { return tile < row_tiles * column_tiles; }

    INLINE int2 corner(int tile) const {  // its first row and first column
        int top = tile / (BAND * column_tiles) * BAND, within = tile % (BAND * column_tiles);
        int height = min(BAND, row_tiles - top);
        return make_int2((top + within % height) * ROWS, (within / height * SHARERS + rank % SHARERS) * COLUMNS);
    }
};

INLINE void load(Shared& shared, const TensorMap& x, const TensorMap& weight, const Work& work) {
    auto load_weight = [&](int stage, int column, int step) {
        shared.full[stage].arrive_expecting(sizeof(Stage));
        stream_box(shared.stages[stage].weight, weight, column, work.first_step + step, shared.full[stage]);
    };
    int ahead = work.has(work.first()) ? min(STAGES, work.steps) : 0;  // the first weights need not wait for x
    for (int step = 0; step < ahead; ++step) load_weight(step, work.corner(work.first()).y, step);
    wait_for_kernel_in_front();

    Ring ring;
    for (int tile = work.first(); work.has(tile); tile = work.next(tile), ahead = 0) {
        int2 corner = work.corner(tile);
        for (int step = 0; step < work.steps; ++step, ring.advance()) {
            if (step >= ahead) {
                shared.empty[ring.stage].wait(ring.phase ^ 1);
                load_weight(ring.stage, corner.y, step);
            }
            for (int half = work.rank % SHARERS; half < 2; half += SHARERS) {
                auto copy = SHARERS == 2 ? load_box_for_both : load_box;
                copy(shared.stages[ring.stage].x[half * ROWS / 2], x, (work.first_step + step) * PANEL,
                     corner.x + half * ROWS / 2, shared.full[ring.stage]);
            }
        }
    }
}

typedef int Sums[BLOCKS][8 * STRIPS];

INLINE void accumulate(Sums& sums, Shared& shared, Ring& ring, const Work& work, int group) {
    int lane = threadIdx.x % 32, previous = 0;
    auto release = [&] { if (lane < SHARERS) shared.empty[previous].arrive_in(SHARERS > 1 ? lane : work.rank); };
    for (int step = 0; step < work.steps; ++step, ring.advance()) {
        Stage& stage = shared.stages[ring.stage];
        u64 x = describe(stage.x[group * BLOCKS * 64]), weight = describe(stage.weight);
        shared.full[ring.stage].wait(ring.phase);
        begin_products();
#pragma unroll
        for (int k = 0; k < PANEL; k += DEPTH)
#pragma unroll
            for (int block = 0; block < BLOCKS; ++block)  // descriptors count in 16 bytes
                multiply(sums[block], x + (block * 64 * PANEL + k) / 16, weight + k / 16, step > 0 || k > 0);
        commit_products();
        await_products<1>();
        if (step > 0) release();
        previous = ring.stage;
    }
    await_products<0>();
    release();
#pragma unroll
    for (int i = 0; i < BLOCKS * 8 * STRIPS; ++i) pin(sums[i / (8 * STRIPS)][i % (8 * STRIPS)]);
}

// The two blocks of a split own alternate strips. This visits an owner's sums, each four with their place in its inbox.
template <typename Visit> INLINE void each_four(Sums& sums, Shared& shared, int owner, Visit visit) {
#pragma unroll
    for (int i = 0; i < STRIPS * BLOCKS * 2; ++i) {
        int strip = i / (BLOCKS * 2), block = i / 2 % BLOCKS, half = i % 2;
        if (strip % 2 == owner)
            visit(&sums[block][8 * strip + 4 * half], shared.inbox[strip / 2][block][half][threadIdx.x]);
    }
}

// Each block sends the other its sums, into the stages that have fallen idle.
INLINE void join_halves(Sums& sums, Shared& shared, int rank) {
    int other = rank ^ 1;
    sync_cluster();
    each_four(sums, shared, other, [=](int* own, int4& slot) {
        store_in(other, &slot, make_int4(own[0], own[1], own[2], own[3]));
    });
    sync_cluster();
    each_four(sums, shared, rank, [](int* own, int4 sent) {
        own[0] += sent.x, own[1] += sent.y, own[2] += sent.z, own[3] += sent.w;
    });
}

// A thread holds two columns of each half of a strip. It trades with its neighbour, to hold four in a row of one half.
template <typename Item> INLINE void trade(Item& left, Item& right) {
    bool odd = threadIdx.x & 1;
    Item given = __shfl_xor_sync(~0u, odd ? left : right, 1);
    if (odd) left = given; else right = given;
}

// A token's second plane is the next row, which the thread four lanes on holds. Only the first row's result counts.
INLINE float join_planes(int sum) {
    if constexpr (PLANES == 1) return sum;
    return (float)sum + (float)__shfl_down_sync(~0u, sum, 4) * (1.0f / FINE);
}

// Writes a thread's share of one row of a strip. `column` is the first of the four that it holds after the trade.
INLINE void write(void* out, long long row_offset, int column, float2 left, float2 right, bool live) {
    if constexpr (EPILOGUE == ADD) {
        trade(left.x, right.x), trade(left.y, right.y);
        if (live) add_to((float*)out + row_offset + column, make_float4(left.x, left.y, right.x, right.y));
    } else if constexpr (EPILOGUE == SWIGLU) {
        float first = left.x * sigmoid(left.x) * left.y, second = right.x * sigmoid(right.x) * right.y;
        trade(first, second);
        if (live) *(u32*)((short*)out + row_offset + column / 2) = two_bf16(first, second);
    } else {
        u32 first = two_bf16(left.x, left.y), second = two_bf16(right.x, right.y);
        trade(first, second);
        if (live) *(uint2*)((short*)out + row_offset + column) = make_uint2(first, second);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) int8_gemm(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, const float* x_scales,
    const float* weight_scales, void* out, const int* row_count, int columns, int panels, int out_stride
) {
    extern __shared__ __align__(1024) char memory[];
    Shared& shared = *(Shared*)memory;
    int rows = *row_count * PLANES, group = __shfl_sync(~0u, threadIdx.x / 128, 0), thread = threadIdx.x % 128;
    if (threadIdx.x < STAGES) shared.full[threadIdx.x].init(1), shared.empty[threadIdx.x].init(4 * GROUPS * SHARERS);
    if (SHARERS > 1) sync_cluster(); else __syncthreads();
    Work work(rows, columns, panels);

    if (group == GROUPS) {
        if constexpr (GROUPS > 1) give_up_registers<LOADER_REGISTERS>();
        if (thread == 0) load(shared, x, weight, work);
        __syncwarp();
        if (SPLIT > 1 && work.has(work.first())) sync_cluster(), sync_cluster();  // those of join_halves
    } else {
        if constexpr (GROUPS > 1) take_registers<MULTIPLIER_REGISTERS>();
        wait_for_kernel_in_front();
        Ring ring;
        for (int tile = work.first(); work.has(tile); tile = work.next(tile)) {
            // The scales are fetched now, and arrive during the products. Row i of a thread is `top + below(i)`.
            int2 corner = work.corner(tile);
            int top = corner.x + group * BLOCKS * 64 + thread / 32 * 16 + thread % 32 / 4, quarter = thread % 4;
            auto below = [](int i) { return i / 2 * 64 + i % 2 * 8; };
            float row_scales[2 * BLOCKS];
#pragma unroll
            for (int i = 0; i < 2 * BLOCKS; ++i)
                row_scales[i] = __ldcg(x_scales + min(top + below(i), rows - 1) / PLANES);
            float2 fetched = *(const float2*)(weight_scales + min(corner.y + 2 * thread, columns - 2));

            Sums sums;
            accumulate(sums, shared, ring, work, group);
            if (!work.has(work.next(tile))) let_next_kernel_launch();
            if constexpr (SPLIT > 1) join_halves(sums, shared, work.rank);

            float2* scales = (float2*)shared.scales[group];
            sync_warpgroup(group);
            if (thread < COLUMNS / 2) scales[thread] = fetched;
            sync_warpgroup(group);
#pragma unroll
            for (int strip = 0; strip < STRIPS; ++strip) {
                int column = corner.y + 16 * strip;
                if (strip % SPLIT != work.rank % SPLIT) continue;
#pragma unroll
                for (int i = 0; i < 2 * BLOCKS; ++i) {
                    auto scaled = [&](int half) {
                        const int* two = &sums[i / 2][8 * strip + 4 * half + i % 2 * 2];
                        float2 scale = scales[8 * strip + 4 * half + quarter];
                        return make_float2(join_planes(two[0]) * row_scales[i] * scale.x,
                                           join_planes(two[1]) * row_scales[i] * scale.y);
                    };
                    int row = top + below(i);
                    write(out, (long long)(row / PLANES) * out_stride, column + quarter % 2 * 8 + quarter / 2 * 4,
                          scaled(0), scaled(1), row < rows && (PLANES == 1 || row % PLANES == 0) && column < columns);
                }
            }
        }
    }
    if (SHARERS > 1) sync_cluster();  // the other block may still be arriving at this one's barriers
}
