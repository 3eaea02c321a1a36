// The GEMM for Hopper: out = epilogue(x @ weight.T), with weights in int8, in bf16 or packed.
//
//   x              int8 [rows * PLANES, K] or bf16 [rows, K], through a TMA descriptor of its panels of 128 bytes
//   weight         int8 or bf16 [columns, K] in the same way, or the codes of a packed weight
//   scales         a packed weight's, through a TMA descriptor, as are its zero_points
//   x_scales       fp32 [rows], in int8
//   column_values  fp32 [columns]: the weight's scales in int8, and otherwise the bias or null
//   global_scales  fp32 [columns], in NVFP4
//   out            bf16 [rows, columns], or [rows, columns / 2] for SWIGLU, or fp32 for ADD; rows out_stride apart
//
// The grid is persistent: it has as many blocks as the GPU runs at once, and each strides over the [ROWS, COLUMNS]
// output tiles. In a block, two threads feed a ring of shared-memory stages by TMA, and GROUPS warpgroups multiply them
// by wgmma.
//
// gemm_ring.cuh has the loading, and gemm_epilogue.cuh the writing. gemm_source.py generates tile.cuh. That defines
// the tile, the weights' FORMAT, the EPILOGUE, x's PLANES, `multiply`, and these choices:
//   SWAPPED      The weights are wgmma's first operand, which comes in blocks of 64. x is its second, which comes in
//                steps of WIDTH_STEP, so a tile multiplies hardly more rows than are live.
//   BY_WARP      A swapped tile of packed weights and very few rows uses mma instead.
//   SHARERS = 2  The two blocks of a cluster take neighbouring columns. Each loads half of their x, for both.
//   SPLIT = 2    They take one tile, and half of K each. They add their int32 sums, which is exact. The grid then has
//                a cluster for every tile.

#include "hopper.cuh"
#include "tile.cuh"
#include "ring.cuh"
#include "gemm_ring.cuh"
#include "gemm_epilogue.cuh"

typedef Sum Sums[BLOCKS][8 * SQUARES];

#if BY_WARP
// Adds a stage's products to the sums. Each warp multiplies by itself, with mma, which rounds as wgmma does. A wgmma of
// so few rows would hold up the decoding for longer.
template <int N, typename Release> INLINE void multiply_stage(
    Sum (&sums)[BLOCKS][N / 2], Stage& stage, WeightReader& reader, int, Release release_previous
) {
    int lane = threadIdx.x % 32;
    release_previous();
#pragma unroll
    for (int slice = 0; slice < SLICES; slice += 2) {
        Fragment x[N / 8];  // Each has 8 rows of two slices.
#pragma unroll
        for (int i = 0; i < N / 8; ++i)
            x[i] = load_fragment(&stage.x[slice / 4][8 * i + lane % 8][(slice % 4 * 2 + lane / 8 ^ lane % 8) * 16]);
#pragma unroll
        for (int j = 0; j < 2 * BLOCKS; ++j) {
            Fragment weights = reader.operand(j / 2, slice + j % 2);
#pragma unroll
            for (int i = 0; i < N / 8; ++i) multiply_in_warp(&sums[j / 2][4 * i], weights, &x[i].pairs[j % 2 * 2]);
        }
    }
}
#else
// Starts to add a stage's products to the sums. It releases the previous stage as soon as those have ended.
template <int N, typename Release> INLINE void multiply_stage(
    Sum (&sums)[BLOCKS][N / 2], Stage& stage, WeightReader& reader, int row, Release release_previous
) {
    constexpr int BATCH = WeightReader::BATCH;
#pragma unroll
    for (int batch = 0; batch < SLICES; batch += BATCH) {
        WeightOperand weights[BATCH * BLOCKS];
#pragma unroll
        for (int i = 0; i < BATCH * BLOCKS; ++i)
            weights[i] = reader.operand(SWAPPED ? i % BLOCKS : 0, batch + i / BLOCKS);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < BATCH * BLOCKS; ++i) {
            int block = i % BLOCKS;
            multiply<N>(sums[block], slice_of(stage.x, row, SWAPPED ? 0 : 64 * block, batch + i / BLOCKS), weights[i]);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (batch == 0) release_previous();
    }
}
#endif

// This is a consumer warpgroup's loop over K, for one tile. It takes the narrowest wgmma that covers `width`.
template <int N = NARROWEST> INLINE void accumulate(
    Sums& sums, Shared& shared, Ring& ring, const TileSchedule& schedule, WeightReader& reader, int row, int width
) {
    if constexpr (N < WIDTH)
        if (N < width) return accumulate<N + WIDTH_STEP>(sums, shared, ring, schedule, reader, row, width);
    int lane = threadIdx.x % 32;
    int previous = 0;
    Sum running[BLOCKS][N / 2] = {};
    auto release = [&] { if (lane < SHARERS) shared.empty[previous].arrive_in(SHARERS > 1 ? lane : schedule.rank); };
    // If the loop could be skipped, the compiler would copy unfinished sums after it, and then serialise every wgmma.
    int step = 0;
#pragma unroll 1
    do {
        Stage& stage = shared.stages[ring.stage];
        shared.full[ring.stage].wait(ring.phase);
        reader.open(stage.weight, step);
        multiply_stage<N>(running, stage, reader, row, [&] { if (step > 0) release(); });
        previous = ring.stage;
        ring.advance();
    } while (++step < schedule.steps);
    if constexpr (!BY_WARP) wgmma_wait<0>();
    release();
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block)
#pragma unroll
        for (int i = 0; i < WIDTH / 2; ++i) {
            if (i < N / 2) pin(running[block][i]);
            sums[block][i] = i < N / 2 ? running[block][i] : 0;
        }
}

// The two blocks of a split own alternate squares. This visits an owner's sums, four at a time, with their inbox entry.
template <typename Visit> INLINE void for_each_quad(Sums& sums, Shared& shared, int owner, Visit visit) {
#pragma unroll
    for (int i = 0; i < SQUARES * BLOCKS * 2; ++i) {
        int square = i / (BLOCKS * 2);
        int block = i / 2 % BLOCKS;
        int half = i % 2;
        if (square % 2 == owner)
            visit(&sums[block][8 * square + 4 * half], shared.inbox[square / 2][block][half][threadIdx.x]);
    }
}

// Each block sends the other its sums, into the stages that have fallen idle.
INLINE void join_halves(Sums& sums, Shared& shared, int rank) {
    int other = rank ^ 1;
    sync_cluster();
    for_each_quad(sums, shared, other, [=](Sum* own, int4& slot) {
        store_in(other, &slot, make_int4(own[0], own[1], own[2], own[3]));
    });
    sync_cluster();
    for_each_quad(sums, shared, rank, [](Sum* own, int4 sent) {
        own[0] += sent.x;
        own[1] += sent.y;
        own[2] += sent.z;
        own[3] += sent.w;
    });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_gemm(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight,
    const __grid_constant__ TensorMap scales, const __grid_constant__ TensorMap zero_points, const float* x_scales,
    const float* column_values, const float* global_scales, void* out, const int* row_count, int columns, int steps,
    int out_stride
) {
    extern __shared__ __align__(1024) char memory[];
    Shared& shared = *(Shared*)memory;
    int rows = *row_count * PLANES;
    int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
    int thread = threadIdx.x % 128;
    if (threadIdx.x < STAGES) {
        shared.full[threadIdx.x].init(2);
        shared.empty[threadIdx.x].init(4 * GROUPS * SHARERS);
    }
    if (SHARERS > 1) sync_cluster(); else __syncthreads();
    TileSchedule schedule(rows, columns, steps);

    if (group == GROUPS) {
        if constexpr (GROUPS > 1) give_up_registers<PRODUCER_REGISTERS>();
        if (thread == 0) load_weights(shared, {weight, scales, zero_points}, schedule);
        if (thread == 32) load_x(shared, x, schedule);
        __syncwarp();
        if (SPLIT > 1 && schedule.has(schedule.first())) {  // The producer must attend both barriers of join_halves.
            sync_cluster();
            sync_cluster();
        }
    } else {
        if constexpr (GROUPS > 1) take_registers<CONSUMER_REGISTERS>();
        wait_for_previous_kernel();
        if (EPILOGUE == STORE) let_next_kernel_launch();  // DeltaNet's gates follow, on the SMs that are left idle.
        int row_in_tile = SWAPPED ? 0 : group * GROUP_ROWS;
        int column_in_tile = SWAPPED ? group * GROUP_COLUMNS : 0;
        Ring ring;
        for (int tile = schedule.first(); schedule.has(tile); tile = schedule.next(tile)) {
            int2 corner = schedule.corner(tile);
            int top = corner.x + row_in_tile;
            int bottom = min(rows, corner.x + schedule.height);
            int left = corner.y + column_in_tile;

            // These are fetched now, and arrive during the products. Adding -0 changes no bit of any sum.
            float2 two_rows, two_columns = make_float2(-0.0f, -0.0f);
            auto scale_of = [&](int row) { return __ldcg(x_scales + min(top + row, rows - 1) / PLANES); };
            if constexpr (FORMAT == INT8) two_rows = make_float2(scale_of(2 * thread), scale_of(2 * thread + 1));
            if (column_values) two_columns = *(const float2*)(column_values + min(left + 2 * thread, columns - 2));

            Sums sums;
            WeightReader reader(column_in_tile, corner.y, global_scales, columns);
            accumulate(sums, shared, ring, schedule, reader, row_in_tile, bottom - top);
            if (!schedule.has(schedule.next(tile))) let_next_kernel_launch();
            if constexpr (SPLIT > 1) join_halves(sums, shared, schedule.rank);

            sync_warpgroup(group);
            if (FORMAT == INT8 && thread < GROUP_ROWS / 2) shared.row_scales[group][thread] = two_rows;
            if (thread < GROUP_COLUMNS / 2) shared.column_values[group][thread] = two_columns;
            sync_warpgroup(group);
            int quarter = thread % 4;
#pragma unroll
            for (int square = 0; square < SQUARES; ++square) {
                if (square % SPLIT != schedule.rank % SPLIT) continue;
#pragma unroll
                for (int i = 0; i < 2 * BLOCKS; ++i) {  // Rows and columns count from the warpgroup's first.
                    int along_first = i / 2 * 64 + thread / 32 * 16;
                    int row = (SWAPPED ? 16 * square : along_first) + i % 2 * 8 + thread % 32 / 4;
                    int column = SWAPPED ? along_first : 16 * square;
                    RowSums own = row_of(&sums[i / 2][8 * square], i % 2);
                    float row_scale = ((float*)shared.row_scales[group])[row];
                    const float2* values = &shared.column_values[group][column / 2 + quarter];
                    write(out, (long long)((top + row) / PLANES) * out_stride,
                          left + column + quarter % 2 * 8 + quarter / 2 * 4, finished(own.left, row_scale, values[0]),
                          finished(own.right, row_scale, values[4]),
                          top + row < bottom && row % PLANES == 0 && left + column < columns);
                }
            }
        }
    }
    if (SHARERS > 1) sync_cluster();  // The other block may still be arriving at this one's barriers.
}
