// Hadamard rotation and int8 quantisation for Hopper, alone or fused with the norm before them.
//
//   values      int8 [rows * PLANES, WIDTH], with rows values_stride apart
//   scales      fp32 [rows], no lower than min_scales [rows] unless that is null
//
// A thread block takes one row. Each four adjacent lanes, a quad, take two runs of 64 channels, which go from memory to
// the matrix instruction and back in registers. So the warps meet only to agree on the row's norm and scale.
//
// The kernels give the bits of kernels_triton/int8.py. So they add in its order, and fuse the same multiplications.
//
// quantise.py generates shape.cuh. That defines WIDTH, PLANES, THREADS, how many blocks are RESIDENT on an SM, the
// constants of kernels_torch/int8.py, the HEAD and TAIL channels into which the Triton kernel cuts a row, and the macro
// of the kernel to compile.

#include "hopper.cuh"
#include "maths.cuh"
#include "shape.cuh"

constexpr int ROTATION = 64;
constexpr int WARPS = THREADS / 32;
constexpr float ROUNDER = 1.5f * (1 << 23);  // Adding this leaves the nearest integer in a float's low bits.

// There are two ways for a thread to hold its share of a quad's bf16 channels. Memory is quickest with eight adjacent
// channels of every 32, and the matrix instruction needs four of every 16.
typedef uint4 Eights[4];
typedef uint2 Fours[8];

INLINE int run_start(int run) { return (threadIdx.x / 32 * 16 + run * 8 + threadIdx.x % 32 / 4) * ROTATION; }
INLINE int eight_start(int i) { return run_start(i / 2) + i % 2 * 32 + threadIdx.x % 4 * 8; }
INLINE int four_offset() { return threadIdx.x % 2 * 8 + threadIdx.x / 2 % 2 * 4; }
INLINE int four_start(int i) { return run_start(i / 4) + i % 4 * 16 + four_offset(); }

// Loads the item that starts at a channel, or zeros if that is past the row's end.
template <typename Item, typename Element> INLINE Item load(const Element* row, int channel) {
    return WIDTH == WARPS * 16 * ROTATION || channel < WIDTH ? *(const Item*)(row + channel) : Item{};
}

// Turns one eight into two fours, or two fours into one eight, by a swap with the lane that is two away.
INLINE void regroup(uint2& low, uint2& high) {
    bool is_upper = threadIdx.x & 2;
    uint2 given = is_upper ? low : high;
    given = make_uint2(__shfl_xor_sync(~0u, given.x, 2), __shfl_xor_sync(~0u, given.y, 2));
    low = is_upper ? given : low;
    high = is_upper ? high : given;
}

INLINE void to_fours(const Eights& eights, Fours& fours) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        fours[2 * i] = make_uint2(eights[i].x, eights[i].y);
        fours[2 * i + 1] = make_uint2(eights[i].z, eights[i].w);
        regroup(fours[2 * i], fours[2 * i + 1]);
    }
}

// Entry (i, j) of the Hadamard matrix is negated if i and j have an odd number of bits in common. This gives the sign
// bits of two bf16 values.
INLINE u32 signs(int i, int j) { return __popc(i & j) % 2 * 0x80008000u; }

// Rotates the quad's two runs. A thread gets 16 adjacent channels of each, because the matrix's columns
// are dealt out to suit.
INLINE void rotate(const Fours& x, float (&rotated)[2][16]) {
    int column = threadIdx.x % 32 / 8 * 16 + threadIdx.x / 4 % 2;
    u32 eighths = 0x3E003E00 ^ column << 31;  // 0x3E00 is 1/8 in bf16.
#pragma unroll
    for (int pair = 0; pair < 16; pair += 2) {
        float sums[4] = {};
#pragma unroll
        for (int step = 0; step < 4; ++step) {
            u32 entries = eighths ^ signs(column, 16 * step) ^ signs(pair, four_offset());
            multiply_16x8x16(sums, {x[step].x, x[4 + step].x, x[step].y, x[4 + step].y},
                             {entries, entries ^ signs(pair, 2)});
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) rotated[i / 2][pair + i % 2] = sums[i];
    }
}

// Returns the row's largest magnitude. As integers, magnitudes rank NaN above all, so a NaN is never lost.
INLINE float peak_of(const float (&rotated)[2][16]) {
    __shared__ int peaks[WARPS];
    float own[2] = {};
#pragma unroll
    for (int i = 0; i < 32; ++i) own[i % 2] = max_or_nan(own[i % 2], fabsf(rotated[i % 2][i / 2]));
    peaks[threadIdx.x / 32] = __reduce_max_sync(~0u, __float_as_int(max_or_nan(own[0], own[1])));
    __syncthreads();
    return __int_as_float(__reduce_max_sync(~0u, peaks[min(threadIdx.x % 32, WARPS - 1)]));
}

// Stores the low byte of each value.
INLINE void store_bytes(char* target, const float (&rounded)[16]) {
    auto two = [&](int i) { return __byte_perm(__float_as_int(rounded[i]), __float_as_int(rounded[i + 1]), 0x40); };
    auto four = [&](int i) { return __byte_perm(two(i), two(i + 2), 0x5410); };
    *(uint4*)target = make_uint4(four(0), four(4), four(8), four(12));
}

INLINE void rotate_and_round(
    const Fours& x, long long row, const float* min_scales, char* values, float* scales, int values_stride
) {
    float rotated[2][16];
    rotate(x, rotated);
    float scale = max_or_nan(peak_of(rotated), SMALLEST_PEAK) * (1.0f / LARGEST);
    if (min_scales) scale = max_or_nan(scale, min_scales[row]);
    if (threadIdx.x == 0) scales[row] = scale;
    float inverse = reciprocal(scale);
#pragma unroll
    for (int run = 0; run < 2; ++run) {
        int channel = run_start(run) + threadIdx.x % 4 * 16;
        if (channel >= WIDTH) break;
        float coarse[16], fine[16];  // The second plane gets what the first one rounded away.
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            coarse[i] = fmaf(rotated[run][i], inverse, ROUNDER);
            fine[i] = fmaf(fmaf(rotated[run][i], inverse, ROUNDER - coarse[i]), FINE, ROUNDER);
        }
        char* target = values + row * PLANES * values_stride + channel;
        store_bytes(target, coarse);
        if (PLANES == 2) store_bytes(target + values_stride, fine);
    }
}

// The last rows go first, because the previous kernel has left those in L2. A surplus block gets a negative row.
INLINE long long own_row(const int* row_count) { return *row_count - 1 - (int)blockIdx.x; }

// With few rows the next GEMM is bound by reading its weights, so it may start on those before this kernel's wait.
INLINE void wait_and_hand_over() {
    if (gridDim.x * PLANES <= 64) let_next_kernel_launch();
    wait_for_previous_kernel();
    let_next_kernel_launch();
}

#ifdef QUANTISE
// x is bf16 [rows, WIDTH].
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) quantise(
    const short* x, const float* min_scales, char* values, float* scales, const int* row_count, int values_stride
) {
    long long row = own_row(row_count);
    wait_and_hand_over();
    if (row < 0) return;
    x += row * WIDTH;
    Eights eights;
#pragma unroll
    for (int i = 0; i < 4; ++i) eights[i] = load<uint4>(x, eight_start(i));
    Fours fours;
    to_fours(eights, fours);
    rotate_and_round(fours, row, min_scales, values, scales, values_stride);
}
#endif

#ifdef RMS_NORM_INT8
// Returns this thread's share of the squares of COUNT channels. Triton deals them out to four warps, in runs.
template <int FIRST, int COUNT> INLINE float sum_squares(const float* x) {
    constexpr int RUN = COUNT / 128 < 16 ? COUNT / 128 : 16;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < COUNT / 128; i += 4) {
        int channel = FIRST + i / RUN * RUN * 128 + threadIdx.x * RUN + i % RUN;
        float4 four = FIRST + COUNT <= WIDTH || channel < WIDTH ? *(const float4*)(x + channel) : float4{};
        sum = i == 0 ? fmaf(four.x, four.x, four.y * four.y) : fmaf(four.y, four.y, fmaf(four.x, four.x, sum));
        sum = fmaf(four.w, four.w, fmaf(four.z, four.z, sum));
    }
    return sum;
}

INLINE float inverse_rms(const float* x, float eps) {
    __shared__ float2 shares[4];
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp < 4) {
        float2 share = {sum_squares<0, HEAD>(x), sum_squares<HEAD, TAIL>(x)};
#pragma unroll
        for (int lanes = 16; lanes > 0; lanes /= 2) {
            share.x += __shfl_xor_sync(~0u, share.x, lanes);
            share.y += __shfl_xor_sync(~0u, share.y, lanes);
        }
        shares[warp] = share;
    }
    __syncthreads();
    float head = (shares[0].x + shares[2].x) + (shares[1].x + shares[3].x);
    float tail = (shares[0].y + shares[2].y) + (shares[1].y + shares[3].y);
    return inverse_root(fmaf(head + tail, 1.0f / WIDTH, eps));
}

// x is fp32 [rows, WIDTH], and gain fp32 [WIDTH]. source, bf16 [rows, WIDTH], gets the norm's output unless it is null.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) rms_norm_int8(
    const float* x, const float* gain, short* source, float eps,
    const float* min_scales, char* values, float* scales, const int* row_count, int values_stride
) {
    long long row = own_row(row_count);
    float4 gains[8], inputs[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) gains[i] = load<float4>(gain, four_start(i));
    wait_and_hand_over();
    if (row < 0) return;
    x += row * WIDTH;
#pragma unroll
    for (int i = 0; i < 8; ++i) inputs[i] = load<float4>(x, four_start(i));
    float factor = inverse_rms(x, eps);
    Fours fours;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        fours[i].x = two_bf16(inputs[i].x * factor * gains[i].x, inputs[i].y * factor * gains[i].y);
        fours[i].y = two_bf16(inputs[i].z * factor * gains[i].z, inputs[i].w * factor * gains[i].w);
    }
    if (source) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            uint2 low = fours[2 * i], high = fours[2 * i + 1];
            regroup(low, high);
            if (eight_start(i) < WIDTH)
                *(uint4*)(source + row * WIDTH + eight_start(i)) = make_uint4(low.x, low.y, high.x, high.y);
        }
    }
    rotate_and_round(fours, row, min_scales, values, scales, values_stride);
}
#endif

#ifdef GATED_NORM_INT8
INLINE float channel_of(const uint4& eight, int i) {
    u32 two = (&eight.x)[i / 2];
    return __int_as_float(i % 2 ? two & 0xFFFF0000 : two << 16);
}

// These are exactly the instructions of `silu` in kernels_triton/maths.py.
INLINE float silu(float x) {
    float root = inverse_root(1.0f + power_of_two(x * -1.4426950408889634f));
    return x * root * root;
}

constexpr int DIM = 2 * ROTATION;  // A head is one run of each of two neighbouring quads.

// Returns the inverse RMS of a head, given the thread's two eights of it.
INLINE float inverse_rms(const uint4* eights, float eps) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        float squares = 0;
#pragma unroll
        for (int j = 0; j < 8; ++j) squares = fmaf(channel_of(eights[i], j), channel_of(eights[i], j), squares);
        sum += squares + __shfl_xor_sync(~0u, squares, 4);
    }
    sum += __shfl_xor_sync(~0u, sum, 2);
    sum += __shfl_xor_sync(~0u, sum, 1);
    return inverse_root(fmaf(sum, 1.0f / DIM, eps));
}

// x and gate are bf16 [rows, WIDTH], and the gate's rows are gate_stride apart. gain is fp32 [DIM].
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) gated_norm_int8(
    const short* x, const short* gate, const float* gain, float eps, int gate_stride,
    const float* min_scales, char* values, float* scales, const int* row_count, int values_stride
) {
    long long row = own_row(row_count);
    float4 gains[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) gains[i / 2][i % 2] = *(const float4*)(gain + eight_start(i / 2) % DIM + i % 2 * 4);
    wait_and_hand_over();
    if (row < 0) return;
    x += row * WIDTH;
    gate += row * gate_stride;
    Eights eights, gates;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        eights[i] = load<uint4>(x, eight_start(i));
        gates[i] = load<uint4>(gate, eight_start(i));
    }
    float factors[2] = {inverse_rms(eights, eps), inverse_rms(eights + 2, eps)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        auto gated = [&](int j) {
            float own_gain = (&gains[i % 2][j / 4].x)[j % 4];
            return channel_of(eights[i], j) * factors[i / 2] * (own_gain * silu(channel_of(gates[i], j)));
        };
        auto two = [&](int j) { return two_bf16(gated(j), gated(j + 1)); };
        eights[i] = make_uint4(two(0), two(2), two(4), two(6));
    }
    Fours fours;
    to_fours(eights, fours);
    rotate_and_round(fours, row, min_scales, values, scales, values_stride);
}
#endif
