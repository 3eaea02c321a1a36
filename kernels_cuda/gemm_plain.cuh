// Weights in int8 or bf16, which wgmma reads from shared memory. gemm_packed.cuh defines the same names.

constexpr float SUM_SCALE = 1;

struct WeightStage {
    char panels[PANELS][COLUMNS][PANEL];
    static constexpr int BYTES = sizeof(panels);

    INLINE void load(const WeightMaps& maps, int column, int step, Barrier& full) {
        // Tall bf16 tiles share their weights through L2. If those left it first, a long run would be 3 to 9% slower.
        auto copy = FORMAT == BF16 && ROWS >= 128 ? load_box : stream_box;
        copy(panels, maps.values, make_int3(0, column, step * PANELS), full);
    }
};

// A tile of under 64 rows still has wgmma read 64. The others lie within the stage, and their sums are not written.
static_assert(SWAPPED || ROWS + PANELS * COLUMNS >= 64, "wgmma would read past the stage");

// Gives a warpgroup the weights' operand of each wgmma.
struct WeightReader {
    static constexpr int BATCH = SLICES;  // This many slices are multiplied between two waits.
    int column;
    const WeightStage* stage;

    INLINE WeightReader(int column_in_tile, int, const float*, int) : column(column_in_tile) {}
    INLINE void open(const WeightStage& weights, int) { stage = &weights; }
    INLINE u64 operand(int block, int slice) const { return slice_of(stage->panels, column, 64 * block, slice); }
};
