// TMA copies of one segment's rows of a bf16 [rows, heads, dim] tensor. Past the segment's end, where the tensor may
// hold NaN, a load gives zeros and a store writes nothing.
//
// TMA knows only the bounds in its descriptor. So `ragged_map` describes the rows three times over: as FAR rows that
// are bounded, as an offset that places their end at the segment's, and as an offset of minus FAR rows.

constexpr int FAR = 1 << 30;
constexpr int PANEL_ROWS = 64, PANEL_COLUMNS = 64;

// This is the box of one copy. Its rows are 128 bytes, swizzled for wgmma.
struct Panel { char bytes[PANEL_ROWS][2 * PANEL_COLUMNS]; };

// These are the `size` rows from `start` on, of one head.
struct Segment { int start, size, head; };

#define RAGGED_BOX(row, column) \
    "r"(column), "r"(FAR - segment.size + row), "r"(segment.head), "r"(segment.start + segment.size), "r"(FAR)

INLINE void load_panel(Panel& target, const TensorMap& map, Segment segment, int row, int column, Barrier& done) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%5], [%6, {%0, %1, %2, %3, %4}], [%7];"
                 :: RAGGED_BOX(row, column), "r"(shared_address(&target)), "l"(&map), "r"(shared_address(&done))
                 : "memory");
}

// One read from global memory fills the same target in both blocks of a cluster.
INLINE void multicast_panel(Panel& target, const TensorMap& map, Segment segment, int row, int column, Barrier& done) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%5], [%6, {%0, %1, %2, %3, %4}], [%7], %8;"
                 :: RAGGED_BOX(row, column), "r"(shared_address(&target)), "l"(&map), "r"(shared_address(&done)),
                    "h"((unsigned short)0b11) : "memory");
}

// Each thread that wrote the panel must first call `show_to_tma`, and then meet this thread at a barrier.
INLINE void store_panel(const Panel& source, const TensorMap& map, Segment segment, int column) {
    asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%6, {%0, %1, %2, %3, %4}], [%5];"
                 :: RAGGED_BOX(0, column), "r"(shared_address(&source)), "l"(&map) : "memory");
}

INLINE void show_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A block must not end while TMA still reads its shared memory.
INLINE void finish_stores() {
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// A strip is 16 columns of a row of panels. Each warp of a warpgroup has 16 of its rows, as a `Fragment`.
INLINE char* half_row(Panel* panels, int strip) {
    int lane = threadIdx.x % 32;
    int row = threadIdx.x % 128 / 32 * 16 + lane % 16;
    int unit = strip % 4 * 2 + lane / 16;  // The swizzle moves units of 16 bytes within their row.
    return &panels[strip / 4].bytes[row][(unit ^ row % 8) * 16];
}

INLINE Fragment read_strip(Panel* panels, int strip) { return load_fragment(half_row(panels, strip)); }

INLINE void write_strip(Panel* panels, int strip, const Fragment& matrix) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(shared_address(half_row(panels, strip))), "r"(matrix.pairs[0]), "r"(matrix.pairs[1]),
                    "r"(matrix.pairs[2]), "r"(matrix.pairs[3]) : "memory");
}
