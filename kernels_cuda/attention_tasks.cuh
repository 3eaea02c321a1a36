// Reads the tables of ops/tables.py, and divides attention's work among the blocks.

constexpr int NONE = -1;

struct Span { int start, size, parent, causal; };
struct Chunk { int start, size, span, offset; };

struct Tables {
    const Span* spans;
    const Chunk* chunks;
    int chunk_count;

    INLINE Chunk chunk(int index) const { return index < chunk_count ? chunks[index] : Chunk{}; }

    // Returns whether two chunks are live, and see the same keys.
    INLINE bool see_alike(int first_index, int second_index) const {
        Chunk first = chunk(first_index);
        Chunk second = chunk(second_index);
        if (first.size == 0 || second.size == 0 || first.span != second.span) return false;
        return first_index == second_index || !spans[first.span].causal;
    }
};

// Says what a block computes. Chunks are taken two at a time, so that an even number of blocks share each KV head.
struct Task {
    int first_chunk, kv_head, first_head, first_column;

    INLINE Task(int block, int chunk_count) {
        constexpr int HEAD_TILES = HEADS_PER_KV / HEADS;
        constexpr int TILES = HEAD_TILES * (DIM / COLUMNS);
        int top = block / (2 * KV_HEADS * TILES) * 2;
        int within = block % (2 * KV_HEADS * TILES);
        bool is_pair = (top + 1) * CHUNKS < chunk_count;
        kv_head = is_pair ? within / (2 * TILES) : within / TILES;
        first_chunk = kv_head < KV_HEADS ? (top + (is_pair ? within / TILES % 2 : 0)) * CHUNKS : chunk_count;
        first_head = kv_head * HEADS_PER_KV + within % HEAD_TILES * HEADS;
        first_column = within % TILES / HEAD_TILES * COLUMNS;
    }
    INLINE int chunk_of(int group) const { return first_chunk + group / HEADS; }
    INLINE Segment rows_of(int group, const Tables& tables) const {
        Chunk chunk = tables.chunk(chunk_of(group));
        return {chunk.start, chunk.size, first_head + group % HEADS};
    }
};

// A block makes one pass over the keys for each run of its chunks that see alike. Returns a bit for each run's first.
INLINE u32 find_passes(const Task& task, const Tables& tables) {
    u32 passes = 0;
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) {
        int index = task.first_chunk + i;
        if (tables.chunk(index).size > 0 && (i == 0 || !tables.see_alike(index - 1, index))) passes |= 1 << i;
    }
    return passes;
}

INLINE bool shares_with_neighbour(const Task& task, const Tables& tables) {
    Task other(blockIdx.x ^ 1, tables.chunk_count);
    return SHARERS == 2 && task.kv_head == other.kv_head && task.first_column == other.first_column
        && tables.see_alike(task.first_chunk, other.first_chunk);
}
