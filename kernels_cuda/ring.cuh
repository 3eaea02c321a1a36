// A position in a ring of STAGES shared-memory stages. The phase of their barriers flips with each lap.

struct Ring {
    int stage = 0;
    int phase = 0;
    INLINE void advance() {
        if (++stage == STAGES) {
            stage = 0;
            phase ^= 1;
        }
    }
};
