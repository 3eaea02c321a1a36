// The GEMM's epilogue, which takes a warp's sums one square of 16 rows and 16 columns at a time. It rounds where the
// Triton GEMM does.

// A thread's part of a row of a square: two neighbouring columns in each half.
struct RowSums { Sum left[2], right[2]; };

// Transposes a warp's 8 by 8 matrix of sums, as their lower and their upper 16 bits.
INLINE void transpose(Sum (&two)[2]) {
    auto bits = [&](int i) { return FORMAT == INT8 ? (int)two[i] : __float_as_int(two[i]); };
    auto sum = [](int bits) { return FORMAT == INT8 ? (Sum)bits : (Sum)__int_as_float(bits); };
    u32 lower = transposed(__byte_perm(bits(0), bits(1), 0x5410));
    u32 upper = transposed(__byte_perm(bits(0), bits(1), 0x7632));
    two[0] = sum(__byte_perm(lower, upper, 0x5410));
    two[1] = sum(__byte_perm(lower, upper, 0x7632));
}

// Returns a thread's row in the upper or the lower half of a square, from its 8 sums as wgmma leaves them.
INLINE RowSums row_of(const Sum* square, int half) {
    if constexpr (!SWAPPED) return {square[2 * half], square[2 * half + 1], square[2 * half + 4], square[2 * half + 5]};
    RowSums row = {square[4 * half], square[4 * half + 1], square[4 * half + 2], square[4 * half + 3]};
    transpose(row.left);
    transpose(row.right);
    return row;
}

// A token's second plane is the next row, which the thread four lanes on holds. Only the first row's result counts.
INLINE float join_planes(int sum) {
    if constexpr (PLANES == 1) return sum;
    return (float)sum + (float)__shfl_down_sync(~0u, sum, 4) * (1.0f / FINE);
}

INLINE float2 finished(const int (&sums)[2], float row_scale, float2 scales) {
    return make_float2(join_planes(sums[0]) * row_scale * scales.x, join_planes(sums[1]) * row_scale * scales.y);
}

INLINE float2 finished(const float (&sums)[2], float, float2 bias) {
    return make_float2(__fmaf_rn(sums[0], SUM_SCALE, bias.x), __fmaf_rn(sums[1], SUM_SCALE, bias.y));
}

// Triton's compiler fuses the last multiplication of the cube with the addition after it.
INLINE float gelu_tanh(float x) { return x * sigmoid(1.5957691216057308f * __fmaf_rn(0.044715f * x * x, x, x)); }

// A thread holds two columns of each half of a square. After this swap it holds four adjacent columns of one half.
template <typename Item> INLINE void swap_with_neighbour(Item& left, Item& right) {
    bool odd = threadIdx.x & 1;
    Item given = __shfl_xor_sync(~0u, odd ? left : right, 1);
    if (odd) left = given; else right = given;
}

// Writes a thread's part of one row of a square. `column` is the first of the four that it holds after the swap.
INLINE void write(void* out, long long row_offset, int column, float2 left, float2 right, bool live) {
    if constexpr (EPILOGUE == ADD) {
        swap_with_neighbour(left.x, right.x);
        swap_with_neighbour(left.y, right.y);
        if (live) add_to((float*)out + row_offset + column, make_float4(left.x, left.y, right.x, right.y));
    } else if constexpr (EPILOGUE == SWIGLU) {
        float first = left.x * sigmoid(left.x) * left.y;
        float second = right.x * sigmoid(right.x) * right.y;
        swap_with_neighbour(first, second);
        if (live) *(u32*)((short*)out + row_offset + column / 2) = two_bf16(first, second);
    } else {
        auto activated = [](float x) { return EPILOGUE == GELU_TANH ? gelu_tanh(x) : x; };
        u32 first = two_bf16(activated(left.x), activated(left.y));
        u32 second = two_bf16(activated(right.x), activated(right.y));
        swap_with_neighbour(first, second);
        if (live) *(uint2*)((short*)out + row_offset + column) = make_uint2(first, second);
    }
}
