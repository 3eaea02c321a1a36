// Arithmetic with exactly the instructions that Triton uses, so that a kernel gives the bits of its Triton twin.

INLINE float max_or_nan(float first, float second) {
    float result;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(first), "f"(second));
    return result;
}

INLINE float reciprocal(float x) {
    float result;
    asm("div.full.f32 %0, %1, %2;" : "=f"(result) : "f"(1.0f), "f"(x));
    return result;
}

INLINE float inverse_root(float x) {
    float result;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

INLINE float power_of_two(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

// One warp adds the product of a bf16 [16, 16] and a bf16 [16, 8] to fp32 sums. It rounds as wgmma does.
INLINE void multiply_16x8x16(float (&sums)[4], uint4 left, uint2 right) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        " {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y));
}
