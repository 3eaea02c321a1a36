// Wrappers for the Hopper PTX instructions that CUDA C++ does not expose. NVRTC compiles this with no toolkit headers.

typedef unsigned int u32;
typedef unsigned long long u64;

struct alignas(64) TensorMap { char opaque[128]; };

#define INLINE __device__ __forceinline__

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Returns the address of the same offset in the shared memory of another block of the cluster.
INLINE u32 address_in(int block, const void* pointer) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(block));
    return address;
}

INLINE void store_in(int block, int4* target, int4 value) {
    asm volatile("st.shared::cluster.v4.b32 [%0], {%1, %2, %3, %4};"
                 :: "r"(address_in(block, target)), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w) : "memory");
}

INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
INLINE void sync_warpgroup(int group) { asm volatile("bar.sync %0, 128;" :: "r"(group + 1) : "memory"); }

// This kernel may start while the previous one is ending. Before the wait it may read only tables and weights.
INLINE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void let_next_kernel_launch() { asm volatile("griddepcontrol.launch_dependents;"); }

template <int COUNT> INLINE void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT));
}
template <int COUNT> INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT)); }

// This is an mbarrier. A phase ends once enough threads have arrived, and so have all the expected bytes.
struct Barrier {
    u64 state;

    INLINE void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
                     :: "r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    INLINE void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :: "r"(shared_address(this)), "r"(bytes) : "memory");
    }
    INLINE void arrive_in(int block) {
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(address_in(block, this)) : "memory");
    }
    INLINE void wait(int phase) {
        asm volatile("{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
                     "  @!over bra again; }" :: "r"(shared_address(this)), "r"(phase) : "memory");
    }
};

// Fetches a descriptor ahead of its first copy.
INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map)); }

// TMA copies a box of a tensor of three dimensions into shared memory, with zeros past the tensor's edges. The corner's
// x is the innermost coordinate.
INLINE void load_box(void* target, const TensorMap& map, int3 corner, Barrier& done) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 :: "r"(shared_address(target)), "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z),
                    "r"(shared_address(&done)) : "memory");
}

// One read from global memory fills the same target in both blocks of a cluster.
INLINE void load_box_multicast(void* target, const TensorMap& map, int3 corner, Barrier& done) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 :: "r"(shared_address(target)), "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z),
                    "r"(shared_address(&done)), "h"((unsigned short)0b11) : "memory");
}

// Loads a box of data that is not wanted again soon, and so should be the first to leave L2.
INLINE void stream_box(void* target, const TensorMap& map, int3 corner, Barrier& done) {
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
                 "  cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 "  [%0], [%1, {%2, %3, %4}], [%5], policy; }"
                 :: "r"(shared_address(target)), "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z),
                    "r"(shared_address(&done)) : "memory");
}

// Describes an operand to wgmma. Its rows are 128 bytes, swizzled as TMA writes them, and each group of eight rows lies
// 1,024 bytes after the last.
INLINE u64 wgmma_descriptor(const void* tile) {
    return (shared_address(tile) & 0x3FFFF) >> 4 | 1ull << 16 | (1024ull >> 4) << 32 | 1ull << 62;
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Keeps the compiler from reading a sum before this point. It does not know that wgmma is asynchronous.
INLINE void pin(int& sum) { asm volatile("" : "+r"(sum) :: "memory"); }
INLINE void pin(float& sum) { asm volatile("" : "+f"(sum) :: "memory"); }

// A warp's 16 by 16 matrix of 16-bit values, as wgmma takes its first operand from registers.
struct Fragment { u32 pairs[4]; };

// Lane i gives the address of the left half of row i, and lane 16 + i that of the right half.
INLINE Fragment load_fragment(const void* half_row) {
    Fragment matrix;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrix.pairs[0]), "=r"(matrix.pairs[1]), "=r"(matrix.pairs[2]), "=r"(matrix.pairs[3])
                 : "r"(shared_address(half_row)));
    return matrix;
}

// One warp adds the product of a bf16 [16, 16] and a bf16 [16, 8] to its fp32 sums, of which each thread has four.
INLINE void multiply_in_warp(float* sums, const Fragment& left, const u32* right) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        " {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left.pairs[0]), "r"(left.pairs[1]), "r"(left.pairs[2]), "r"(left.pairs[3]), "r"(right[0]), "r"(right[1]));
}

// Transposes a warp's 8 by 8 matrix of 16-bit values. Each thread has two neighbours in a row.
INLINE u32 transposed(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

INLINE u32 two_bf16(float first, float second) {
    u32 both;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
    return both;
}

// L2 does the addition, so the thread waits for no load. Each address gets one addend, so order plays no part.
INLINE void add_to(float* target, float4 value) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 :: "l"(target), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w));
}

// These are exactly the instructions of Triton's tl.sigmoid, so that both GEMMs give the same bits.
INLINE float sigmoid(float x) {
    float power, result;
    asm("ex2.approx.f32 %0, %1;" : "=f"(power) : "f"((0.0f - x) * 1.4426950408889634f));
    asm("div.full.f32 %0, %1, %2;" : "=f"(result) : "f"(1.0f), "f"(power + 1.0f));
    return result;
}
