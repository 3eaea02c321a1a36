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
    u32 columns[2] = {right.x, right.y};
    multiply_in_warp(sums, Fragment{{left.x, left.y, left.z, left.w}}, columns);
}
