// Prefill attention over segment trees for Hopper. It gives the bits of kernels_triton/attention.py.
//
//   q, gate, out  bf16 [rows, heads, DIM], through ragged TMA descriptors
//   keys, values  bf16 [capacity, KV_HEADS, DIM], likewise
//   spans, chunks tables of `Span` and `Chunk`
//
// A warpgroup attends from one chunk for one head. A block has GROUPS of them, for HEADS heads of one chunk or for one
// head of CHUNKS chunks. One more warp feeds them all through a ring of shared-memory stages, KEYS keys at a time.
// A warpgroup starts one step's scores together with the sums of the step before, and then takes the softmax.
//
// attention.py generates tile.cuh. That defines the model's shape, the wgmma instructions, and these:
//   HELD_STRIPS  A warpgroup keeps this many strips of its queries in registers, to spare shared memory's bandwidth.
//   COLUMNS      A block computes this many of a head's columns. Fewer than DIM spread a few queries over more SMs.
//   SHARERS      With 2, the blocks of a cluster each load half of any keys and values that both want.

#include "hopper.cuh"
#include "maths.cuh"
#include "tile.cuh"
#include "ring.cuh"
#include "attention_panels.cuh"
#include "attention_softmax.cuh"
#include "attention_tasks.cuh"

constexpr int GROUPS = HEADS * CHUNKS;
constexpr int THREADS = 128 * (GROUPS + 1);
constexpr int KEY_PANELS = (DIM + PANEL_COLUMNS - 1) / PANEL_COLUMNS;
constexpr int VALUE_PANELS = (COLUMNS + PANEL_COLUMNS - 1) / PANEL_COLUMNS;
static_assert(HEADS <= 2, "a stage has room for two heads' gates");
static_assert(CHUNKS == 1 || (HEADS == 1 && SHARERS == 1 && !GATED), "these all need a block to have one chunk");

// The producer warpgroup hands its registers to the consumers. A single consumer warpgroup has enough without them.
constexpr int PRODUCER_REGISTERS = GROUPS == 2 ? 24 : 32;
constexpr int CONSUMER_REGISTERS = (65536 / THREADS / 8 * 8 * (GROUPS + 1) - PRODUCER_REGISTERS) / GROUPS / 8 * 8;

// The producer sends this with each step's keys. See `mask`.
struct alignas(4) Step { short visible; bool is_diagonal, is_last; };

struct Shared {
    Panel queries[GROUPS][KEY_PANELS];  // The results leave through here too.
    Panel keys[STAGES][KEY_PANELS];
    Panel values[STAGES][VALUE_PANELS];
    Barrier queries_full[GROUPS], keys_full[STAGES], keys_empty[STAGES], values_full[STAGES], values_empty[STAGES];
    Step steps[STAGES];

    // The gates follow the last step, in the room of its successor.
    INLINE Panel* gates(int stage, int group) { return group == 0 ? keys[stage] : values[stage]; }
    INLINE Barrier& gates_full(int stage, int group) { return group == 0 ? keys_full[stage] : values_full[stage]; }
    INLINE Barrier& gates_empty(int stage, int group) { return group == 0 ? keys_empty[stage] : values_empty[stage]; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch reserves too little shared memory");

// Returns a value that all of a warp's threads have. The compiler can then keep it in a uniform register.
INLINE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

INLINE bool is_first_warp() { return uniform(threadIdx.x / 32 % 4) == 0; }

// Picks the same one of a warp's threads each time, in such a way that the compiler knows it to be alone.
INLINE bool is_elected() {
    int elected;
    asm volatile("{ .reg .pred elected; elect.sync _|elected, ~0; selp.b32 %0, 1, 0, elected; }" : "=r"(elected));
    return elected;
}

// Loads a row of panels. Blocks that are sharing take alternate ones.
template <int PANELS>
INLINE void load(Panel* panels, const TensorMap& map, Segment rows, int row, int column, Barrier& full, bool sharing) {
    if (!is_elected()) return;
    full.arrive_expecting(PANELS * sizeof(Panel));
    if (sharing) {
#pragma unroll
        for (int even = 0; even < PANELS; even += 2)
            if (int i = even + blockIdx.x % 2; i < PANELS)
                multicast_panel(panels[i], map, rows, row, column + i * PANEL_COLUMNS, full);
    } else {
#pragma unroll
        for (int i = 0; i < PANELS; ++i) load_panel(panels[i], map, rows, row, column + i * PANEL_COLUMNS, full);
    }
}

// The producer's pass sends the keys of the chunk's own segment, and then those of each ancestor.
INLINE void send_pass(
    Shared& shared, Ring& next, const TensorMap& keys, const TensorMap& values, const Task& task, Chunk chunk,
    const Span* spans, bool sharing
) {
    for (int index = chunk.span; index != NONE;) {
        Span span = spans[index];
        bool is_diagonal = span.causal && index == chunk.span;
        Segment rows = {span.start, is_diagonal ? chunk.offset + chunk.size : span.size, task.kv_head};
        int visible = is_diagonal ? chunk.offset + 1 : span.size;
        int first = 0;
#pragma unroll 1
        do {
            shared.keys_empty[next.stage].wait(next.phase ^ 1);
            bool is_last = first + KEYS >= rows.size && span.parent == NONE;
            if (is_elected()) shared.steps[next.stage] = {(short)min(visible - first, KEYS), is_diagonal, is_last};
            load<KEY_PANELS>(shared.keys[next.stage], keys, rows, first, 0, shared.keys_full[next.stage], sharing);
            shared.values_empty[next.stage].wait(next.phase ^ 1);
            load<VALUE_PANELS>(shared.values[next.stage], values, rows, first, task.first_column,
                               shared.values_full[next.stage], sharing);
            next.advance();
            first += KEYS;
        } while (first < rows.size);
        index = span.parent;
    }
}

typedef float Sums[COLUMNS / 2];

template <int COUNT> INLINE void pin_all(float (&sums)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) pin(sums[i]);
}

// This is a consumer warpgroup.
struct Consumer {
    Shared& shared;
    int group;
    bool sharing;
    Ring next;

    // Two heads take turns to start their products, so that one's softmax falls within the other's products.
    INLINE void await_turn() const {
        if (HEADS == 2) asm volatile("bar.sync %0, 256;" :: "r"(1 + GROUPS + group) : "memory");
    }
    INLINE void pass_turn() const {
        if (HEADS == 2) asm volatile("bar.arrive %0, 256;" :: "r"(1 + GROUPS + (group ^ 1)) : "memory");
    }

    INLINE void release(Barrier& empty) const {
        int lane = threadIdx.x % 32;
        if (lane <= sharing) empty.arrive_in(blockIdx.x % SHARERS ^ lane);
    }

    INLINE Step await_keys() const {
        shared.keys_full[next.stage].wait(next.phase);
        u32 step = uniform(*(u32*)&shared.steps[next.stage]);
        return *(Step*)&step;
    }

    INLINE void start_scores(Scores& scores, const Fragment* held) const {
        u64 queries = wgmma_descriptor(shared.queries[group]);
        u64 keys = wgmma_descriptor(shared.keys[0]) + next.stage * (sizeof(shared.keys[0]) / 16);
        wgmma_fence();
#pragma unroll
        for (int strip = 0; strip < DIM / 16; ++strip) {
            int offset = (strip / 4 * sizeof(Panel) + strip % 4 * 32) / 16;  // Descriptors count in units of 16 bytes.
            if (strip < HELD_STRIPS) multiply_keys(scores, held[strip], keys + offset, strip > 0);
            else multiply_keys(scores, queries + offset, keys + offset, strip > 0);
        }
        wgmma_commit();
    }

    INLINE void start_sums(Sums& sums, const Fragment* probabilities, Ring position) const {
        // The values are transposed, so their descriptor also gives the distance from one panel to the next.
        u64 values = wgmma_descriptor(shared.values[0]) + ((sizeof(Panel) / 16 - 1) << 16)
            + position.stage * (sizeof(shared.values[0]) / 16);
        shared.values_full[position.stage].wait(position.phase);
        wgmma_fence();
#pragma unroll
        for (int strip = 0; strip < KEYS / 16; ++strip)
            multiply_values(sums, probabilities[strip], values + strip * sizeof(Panel) / 4 / 16, true);
        wgmma_commit();
    }

    // Attends to one pass's keys.
    INLINE void attend(Sums& sums, Softmax& softmax, float scale) {
        Fragment held[HELD_STRIPS];
        Fragment probabilities[KEYS / 16];
        Scores scores;
        Step step = {};
        Ring previous;
        auto take_softmax = [&] {
            pin_all(scores);
            release(shared.keys_empty[next.stage]);
            if (step.visible < KEYS) mask(scores, step.visible, step.is_diagonal);
            softmax.fold(scores, scale);
            pin_all(scores);
        };
        auto await_sums = [&] {
            wgmma_wait<0>();
            pin_all(sums);
        };
        auto end_step = [&] {
#pragma unroll
            for (int i = 0; i < KEYS / 4; ++i)
                probabilities[i / 4].pairs[i % 4] = two_bf16(scores[2 * i], scores[2 * i + 1]);
            previous = next;
            next.advance();
        };

        shared.queries_full[group].wait(0);
#pragma unroll
        for (int strip = 0; strip < HELD_STRIPS; ++strip) held[strip] = read_strip(shared.queries[group], strip);
        if (group == 1) pass_turn();
        step = await_keys();
        await_turn();
        start_scores(scores, held);
        pass_turn();
        wgmma_wait<0>();
        take_softmax();
        end_step();

        while (!step.is_last) {
            step = await_keys();
            await_turn();
            start_scores(scores, held);
            start_sums(sums, probabilities, previous);
            pass_turn();
            wgmma_wait<1>();
            take_softmax();
            // The wait comes after the branch, or else ptxas would move it ahead of the softmax.
            if (softmax.needs_rescale()) {
                await_sums();
                softmax.rescale(sums);
            }
            await_sums();
            release(shared.values_empty[previous.stage]);
            end_step();
        }

        await_turn();
        start_sums(sums, probabilities, previous);
        if (group == 0) pass_turn();
        await_sums();
        release(shared.values_empty[previous.stage]);
    }

    // Lets other chunks' passes go by.
    INLINE void skip(int passes) {
        for (; passes > 0; next.advance()) {
            passes -= await_keys().is_last;
            release(shared.keys_empty[next.stage]);
            shared.values_full[next.stage].wait(next.phase);
            release(shared.values_empty[next.stage]);
        }
    }

    INLINE void write(const Sums& sums, const Softmax& softmax, const TensorMap& out, Segment rows, int column) const {
        float norms[2] = {reciprocal(softmax.totals[0]), reciprocal(softmax.totals[1])};
        if (GATED) shared.gates_full(next.stage, group).wait(next.phase);
        sync_warpgroup(group);  // No warp may still be multiplying the queries.
#pragma unroll
        for (int strip = 0; strip < COLUMNS / 16; ++strip) {
            Fragment gates = GATED ? read_strip(shared.gates(next.stage, group), strip) : Fragment{};
            Fragment results;
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                float left = sums[8 * strip + 2 * i] * norms[i % 2];
                float right = sums[8 * strip + 2 * i + 1] * norms[i % 2];
                if (GATED) {
                    left *= sigmoid(__uint_as_float(gates.pairs[i] << 16));
                    right *= sigmoid(__uint_as_float(gates.pairs[i] & 0xffff0000));
                }
                results.pairs[i] = two_bf16(left, right);
            }
            write_strip(shared.queries[group], strip, results);
        }
        show_to_tma();
        sync_warpgroup(group);
        if (is_first_warp() && is_elected()) {
            for (int i = 0; i < VALUE_PANELS; ++i)
                store_panel(shared.queries[group][i], out, rows, column + i * PANEL_COLUMNS);
            finish_stores();
        }
        __syncwarp();
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) attention(
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap keys,
    const __grid_constant__ TensorMap values, const __grid_constant__ TensorMap gate,
    const __grid_constant__ TensorMap out, const Span* __restrict__ spans, const Chunk* __restrict__ chunks,
    int chunk_count, float scale
) {
    extern __shared__ __align__(1024) char memory[];
    Shared& shared = *(Shared*)memory;
    Tables tables = {spans, chunks, chunk_count};
    Task task(blockIdx.x, chunk_count);
    u32 passes = find_passes(task, tables);
    if (passes == 0) {
        if (blockIdx.x == 0) wait_for_previous_kernel();  // Otherwise the next kernel could overtake that one.
        return;
    }
    bool sharing = shares_with_neighbour(task, tables);
    int group = uniform(threadIdx.x / 128);
    if (threadIdx.x < GROUPS) shared.queries_full[threadIdx.x].init(1);
    if (threadIdx.x < STAGES) {
        shared.keys_full[threadIdx.x].init(1);
        shared.values_full[threadIdx.x].init(1);
        shared.keys_empty[threadIdx.x].init(4 * GROUPS * (1 + sharing));
        shared.values_empty[threadIdx.x].init(4 * GROUPS * (1 + sharing));
    }
    if (threadIdx.x == 128 * GROUPS) {
        prefetch_map(q);
        prefetch_map(keys);
        prefetch_map(values);
        prefetch_map(out);
    }
    if (sharing) sync_cluster(); else __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_launch();

    if (group == GROUPS) {
        if constexpr (GROUPS > 1) give_up_registers<PRODUCER_REGISTERS>();
        if (is_first_warp()) {
            for (int to = 0; to < GROUPS; ++to)
                if (Segment rows = task.rows_of(to, tables); rows.size > 0)
                    load<KEY_PANELS>(shared.queries[to], q, rows, 0, 0, shared.queries_full[to], false);
            Ring next;
#pragma unroll 1
            for (int i = 0; i < CHUNKS; ++i)
                if (passes >> i & 1)
                    send_pass(shared, next, keys, values, task, chunks[task.first_chunk + i], spans, sharing);
            for (int to = 0; GATED && to < GROUPS; ++to) {
                shared.gates_empty(next.stage, to).wait(next.phase ^ 1);
                load<VALUE_PANELS>(shared.gates(next.stage, to), gate, task.rows_of(to, tables), 0, task.first_column,
                                   shared.gates_full(next.stage, to), false);
            }
        }
        __syncwarp();
    } else {
        if constexpr (GROUPS > 1) take_registers<CONSUMER_REGISTERS>();
        Consumer consumer = {shared, group, sharing};
        bool is_live = CHUNKS == 1 || task.rows_of(group, tables).size > 0;
        int later_passes = CHUNKS == 1 ? 0 : __popc(passes >> (group + 1));
        if (CHUNKS > 1) consumer.skip(__popc(passes) - later_passes - is_live);
        if (is_live) {
            Sums sums = {};
            Softmax softmax;
            consumer.attend(sums, softmax, scale);
            consumer.write(sums, softmax, out, task.rows_of(group, tables), task.first_column);
        }
        consumer.skip(later_passes);
    }
    if (sharing) sync_cluster();  // The other block may still be arriving at this one's barriers.
}
