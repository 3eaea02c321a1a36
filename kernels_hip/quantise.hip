// A row's norm, rotation and quantisation, in one pass over memory. A workgroup takes one row.
//
// A thread holds runs of 16 channels in registers, so four adjacent threads hold one block of the rotation.
// Threads exchange values only within 32 lanes, so NVRTC compiles this file too.
//
// Constants: the row's WIDTH, THREADS, the HEAD size of the gated norm, PLANES, SMALLEST_PEAK, LARGEST and FINE.
// With AT_LEAST, no scale comes out below the one that is there already.
#include "portable.h"

constexpr int RUN = 16, RUNS = (WIDTH / RUN + THREADS - 1) / THREADS;  // of each thread
constexpr int TEAM = 32;
constexpr float ROUNDER = 12582912.0f;  // 1.5 * 2^23. Adding it leaves the nearest integer in a float's low bits.

typedef Pack<float, RUN> Run;

#define EACH_RUN UNROLLED for (int run = 0; run < RUNS; run++)
#define EACH_CHANNEL UNROLLED for (int i = 0; i < RUN; i++)

INLINE int start_of(int run) { return (run * THREADS + thread_id()) * RUN; }

// Past the row's end a run is zeros.
INLINE Run read(const float* row, int run) { return start_of(run) < WIDTH ? load<RUN>(row + start_of(run)) : Run{}; }

INLINE Run read(const bf16* row, int run) {
  Pack<unsigned, RUN / 2> pairs = {};
  if (start_of(run) < WIDTH) pairs = load<RUN / 2>(reinterpret_cast<const unsigned*>(row + start_of(run)));
  Run values;
  EACH_CHANNEL values.at[i] = widened(pairs.at[i / 2] >> i % 2 * 16);
  return values;
}

struct Add {
  INLINE unsigned operator()(unsigned a, unsigned b) const { return bits_of(float_of(a) + float_of(b)); }
};

// On a magnitude's bits. As integers they rank NaN above all, so a NaN is never rounded away.
struct Larger {
  INLINE unsigned operator()(unsigned a, unsigned b) const { return a > b ? a : b; }
};

template <int LANES, class Combine>
INLINE unsigned across_lanes(unsigned value, Combine combine) {
  if constexpr (LANES > 1) value = across_lanes<LANES / 2>(combine(value, from_partner<LANES / 2>(value)), combine);
  return value;
}

template <class Combine>
INLINE unsigned across_row(unsigned value, Combine combine) {
  __shared__ unsigned teams[THREADS / TEAM];  // each kind of `Combine` has its own
  value = across_lanes<TEAM>(value, combine);
  if (thread_id() % TEAM == 0) teams[thread_id() / TEAM] = value;
  barrier();
  value = teams[0];
  UNROLLED for (int team = 1; team < THREADS / TEAM; team++) value = combine(value, teams[team]);
  return value;
}

INLINE float sum_of_squares(const Run& values) {
  float sum = 0;
  EACH_CHANNEL sum += values.at[i] * values.at[i];
  return sum;
}

template <int DISTANCE>
INLINE void butterfly_across_lanes(Run& values) {
  float sign = thread_id() & DISTANCE ? -1.0f : 1.0f;
  EACH_CHANNEL values.at[i] = float_of(from_partner<DISTANCE>(bits_of(values.at[i]))) + sign * values.at[i];
}

// The fast Walsh-Hadamard transform of 64 channels.
INLINE void rotate(Run& values) {
  UNROLLED for (int distance = 1; distance < RUN; distance *= 2) EACH_CHANNEL if (!(i & distance)) {
    float low = values.at[i], high = values.at[i | distance];
    values.at[i] = low + high, values.at[i | distance] = low - high;
  }
  butterfly_across_lanes<1>(values);
  butterfly_across_lanes<2>(values);
  EACH_CHANNEL values.at[i] *= 0.125f;
}

INLINE void rotate_and_round(Run (&row)[RUNS], signed char* values, int stride, float* scale_out) {
  unsigned peak = bits_of(SMALLEST_PEAK);
  EACH_RUN {
    rotate(row[run]);
    EACH_CHANNEL peak = Larger()(peak, bits_of(row[run].at[i]) & 0x7fffffff);
  }
  float scale = float_of(across_row(peak, Larger())) / LARGEST;
  if constexpr (AT_LEAST) scale = float_of(Larger()(bits_of(scale), bits_of(*scale_out)));  // the same after the store
  float stretch = 1.0f / scale;
  if (thread_id() == 0) *scale_out = scale;
  UNROLLED for (int plane = 0; plane < PLANES; plane++, stretch = FINE) EACH_RUN if (start_of(run) < WIDTH) {
    Pack<unsigned, RUN / 4> rounded = {};
    EACH_CHANNEL {
      float steps = row[run].at[i] * stretch, shifted = steps + ROUNDER;
      rounded.at[i / 4] |= (bits_of(shifted) & 255) << i % 4 * 8;
      row[run].at[i] = steps - (shifted - ROUNDER);  // what is left for the next plane
    }
    store(reinterpret_cast<unsigned*>(values + plane * stride + start_of(run)), rounded);
  }
}

KERNEL(THREADS) quantise(const bf16* x, signed char* values, float* scales, const int* row_count, int values_stride) {
  long index = group_id();
  if (index >= *row_count) return;
  Run row[RUNS];
  EACH_RUN row[run] = read(x + index * WIDTH, run);
  rotate_and_round(row, values + index * PLANES * values_stride, values_stride, scales + index);
}

// `source`, unless it is null, receives the row before its rotation.
KERNEL(THREADS) rms_norm_int8(
    const float* x, const float* gain, bf16* source, float eps,
    signed char* values, float* scales, const int* row_count, int values_stride) {
  long index = group_id();
  if (index >= *row_count) return;
  Run row[RUNS], gains[RUNS];
  EACH_RUN row[run] = read(x + index * WIDTH, run), gains[run] = read(gain, run);
  float squares = 0;
  EACH_RUN squares += sum_of_squares(row[run]);
  float shrink = inverse_root(float_of(across_row(bits_of(squares), Add())) / WIDTH + eps);
  EACH_RUN {
    Pack<bf16, RUN> normed;
    EACH_CHANNEL row[run].at[i] = widened(normed.at[i] = narrowed(row[run].at[i] * shrink * gains[run].at[i]));
    if (source && start_of(run) < WIDTH) store(source + index * WIDTH + start_of(run), normed);
  }
  rotate_and_round(row, values + index * PLANES * values_stride, values_stride, scales + index);
}

KERNEL(THREADS) gated_norm_int8(
    const bf16* x, const bf16* gate, const float* gain, float eps, int gate_stride,
    signed char* values, float* scales, const int* row_count, int values_stride) {
  long index = group_id();
  if (index >= *row_count) return;
  Run row[RUNS], gates[RUNS], gains = load<RUN>(gain + thread_id() * RUN % HEAD);
  EACH_RUN row[run] = read(x + index * WIDTH, run), gates[run] = read(gate + index * gate_stride, run);
  EACH_RUN {
    float squares = float_of(across_lanes<HEAD / RUN>(bits_of(sum_of_squares(row[run])), Add()));
    float shrink = start_of(run) < WIDTH ? inverse_root(squares / HEAD + eps) : 0;
    EACH_CHANNEL {
      float z = gates[run].at[i];
      row[run].at[i] = widened(narrowed(row[run].at[i] * shrink * (gains.at[i] * (z * sigmoid(z)))));
    }
  }
  rotate_and_round(row, values + index * PLANES * values_stride, values_stride, scales + index);
}
