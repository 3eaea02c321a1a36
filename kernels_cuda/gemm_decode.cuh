// Decodes packed weights two at a time. A pair is two bf16 numbers in a register, or the two words with their codes.
//
// Decoding bounds a small batch, so a code is never converted. Its bits are only moved to where bf16 reads them as a
// tiny multiple of its value, often a subnormal one, and a power of two in the scale makes up for most of that. For all
// of it, the scale would overflow. So the weights come out SUM_SCALE times too small, and the epilogue multiplies that
// back. Powers of two change no rounding, so this gives the bits of loading for any scale from 2^-80 to 2^26.

constexpr int SHORTFALL = 32;
constexpr int CODE_SHORTFALL = FORMAT == INT4 ? 6 : FORMAT == FP8 ? 120 : 126;  // `code_values` is 2^this too small.
constexpr u32 BOTH = 0x00010001;

__device__ constexpr float two_to(int exponent) {
    return exponent == 0 ? 1.0f : exponent > 0 ? 2 * two_to(exponent - 1) : two_to(exponent + 1) / 2;
}
constexpr float SUM_SCALE = two_to(SHORTFALL);
constexpr float SCALE_FACTOR = two_to(CODE_SHORTFALL - SHORTFALL);

INLINE u32 pair_of_powers(int exponent) { return (127 + exponent << 7) * BOTH; }
INLINE u32 negated(u32 pair) { return pair ^ 0x8000 * BOTH; }

INLINE u32 pair_product(u32 left, u32 right) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(left) : "r"(right));
    return left;
}

INLINE u32 pair_fma(u32 left, u32 right, u32 addend) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(left) : "r"(right), "r"(addend));
    return left;
}

// Returns a field of 4 bits from both words, still in its half of the lower byte. In bf16 that is the code times
// 2^-133, or 2^-129 in the upper half.
INLINE u32 nibbles(u32 words, int field) { return words >> field / 2 * 8 & 15 * BOTH << field % 2 * 4; }

// Returns the numbers that a field of both words stands for, before scaling. They are exact.
INLINE u32 code_values(u32 words, int field, u32 zero_point) {
    if constexpr (FORMAT == INT4) {
        u32 minus_zero = pair_product((zero_point & 15) * BOTH, negated(pair_of_powers(127)));
        return pair_fma(nibbles(words, field), pair_of_powers(127 - field % 2 * 4), minus_zero);
    } else if constexpr (FORMAT == NVFP4) {  // The product has a copy of a code for its sign, and one for the rest.
        return nibbles(words, field) * (0x1040 >> field % 2 * 4) & 0x81C0 * BOTH;
    } else {
        u32 result = (field ? words : words << 8) & 0x8000 * BOTH;
        // This is result | (shifted & mask), for which the compiler would take two instructions.
        asm("lop3.b32 %0, %1, %2, %0, 0xEA;" : "+r"(result) : "r"(field ? words >> 4 : words << 4), "r"(0x07F0 * BOTH));
        return result;
    }
}

// NVFP4's global scale, by which the scale of each group is divided.
struct Divisor {
    float value, inverse;

    // One Newton step gives the correctly rounded quotient of any E4M3 number, in a third of a division's work.
    INLINE float divide(float dividend) const {
        float quotient = dividend * inverse;
        return __fmaf_rn(__fmaf_rn(-quotient, value, dividend), inverse, quotient);
    }
};

// Reads the scale in the lowest bits of a word.
INLINE float scale_value(u32 scale) {
    float value = __uint_as_float(scale << 32 - SCALE_BITS);  // bf16 is the upper half of fp32.
    if constexpr (SCALE == FLOAT16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)scale));
    if constexpr (SCALE == FLOAT8_E4M3FN) value = __uint_as_float(__float_as_int(value) >> 4 & 0x87F00000) * 0x1p120f;
    return value;
}

INLINE u32 scaled(u32 pair, float scale) {
    return two_bf16(__uint_as_float(pair << 16) * scale, __uint_as_float(pair & 0xFFFF0000) * scale);
}

// Returns the INT4 or FP8 weights of one field of two words. The scale and the zero point are in their lowest bits.
INLINE u32 decoded(u32 words, int field, u32 scale, u32 zero_point) {
    if constexpr (SCALE != BFLOAT16)
        return scaled(code_values(words, field, zero_point), scale_value(scale) * SCALE_FACTOR);
    // A code times a bf16 scale is exact in fp32, so multiplying in bf16 rounds it just the same.
    u32 twice = __byte_perm(scale, 0, 0x1010);
    auto scale_times = [=](int exponent) { return pair_product(twice, pair_of_powers(exponent)); };
    if constexpr (FORMAT == INT4 && !HAS_ZERO_POINTS) {
        static_assert(SYMMETRIC_ZERO == 8, "the zero point times the scale must be exact in bf16");
        u32 minus_zero = negated(scale_times(3 - SHORTFALL));
        return pair_fma(nibbles(words, field), scale_times(133 - field % 2 * 4 - SHORTFALL), minus_zero);
    }
    return pair_product(code_values(words, field, zero_point), scale_times(CODE_SHORTFALL - SHORTFALL));
}
