// The online softmax of kernels_triton/attention.py, with the instructions and the order of sums that Triton gives it.
//
// In a wgmma's result, a thread holds part of two rows, which lie eight apart. It shares them with three other threads.

constexpr int KEYS = 64;  // keys in a step

typedef float Scores[KEYS / 2];

INLINE constexpr int row_of(int i) { return i / 2 % 2; }  // Returns 0 for the thread's upper row, and 1 for its lower.

INLINE float minus_infinity() { return __int_as_float(0xff800000); }

// The first row sees `visible` of the keys. On a causal diagonal, each row sees one more than the row before it.
INLINE void mask(Scores& scores, int visible, bool is_diagonal) {
    int upper_row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
    int first_key = threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) {
        int seen = visible + (is_diagonal ? upper_row + 8 * row_of(i) : 0);
        if (i / 4 * 8 + i % 2 >= seen - first_key) scores[i] = minus_infinity();
    }
}

// Reduces one of a thread's rows from left to right, and then across the threads that share it.
template <typename Join> INLINE float reduce(const Scores& scores, int row, Join join) {
    float result = scores[2 * row];
#pragma unroll
    for (int i = 2 * row + 1; i < KEYS / 2; ++i)
        if (row_of(i) == row) result = join(result, scores[i]);
    result = join(result, __shfl_xor_sync(~0u, result, 2));
    return join(result, __shfl_xor_sync(~0u, result, 1));
}

struct Softmax {
    float maxima[2] = {minus_infinity(), minus_infinity()};
    float totals[2] = {0, 0};
    float rescales[2];  // The last step calls for the earlier steps' sums to be multiplied by these.

    // Replaces a step's scores with their unnormalised probabilities. `scale` includes log2(e).
    INLINE void fold(Scores& scores, float scale) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            float highest = reduce(scores, row, [](float a, float b) { return fmaxf(a, b); });
            float maximum = fmaxf(maxima[row], highest * scale);
            rescales[row] = power_of_two(maxima[row] - maximum);
            maxima[row] = maximum;
        }
#pragma unroll
        for (int i = 0; i < KEYS / 2; ++i) scores[i] = power_of_two(fmaf(scores[i], scale, -maxima[row_of(i)]));
#pragma unroll
        for (int row = 0; row < 2; ++row)
            totals[row] = fmaf(totals[row], rescales[row], reduce(scores, row, [](float a, float b) { return a + b; }));
    }

    // After the first few steps a row's maximum seldom rises, and a multiplication by 1 can be left out.
    INLINE bool needs_rescale() const { return __any_sync(~0u, rescales[0] != 1 || rescales[1] != 1); }

    template <int COUNT> INLINE void rescale(float (&sums)[COUNT]) const {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) sums[i] *= rescales[row_of(i)];
    }
};
