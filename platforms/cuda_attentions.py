"""The tiles of the hand-written attention for Hopper, and the sizes of batch that each one serves."""

from dataclasses import replace

from oneread.ops.tables import CHUNK

from .attentions import AttentionCandidate


def hopper_attentions(processors: int) -> list[AttentionCandidate]:
    """Return a candidate for each tile of the CUDA attention. They serve Qwen3.5's decoders and its larger tower.

    Heads of 64 channels are left to Triton. Their time goes to the softmax, and it is as fast there.
    """
    from oneread.kernels_cuda.attention import Attention, Tile

    def candidate(tile: Tile, min_queries: int = 0) -> AttentionCandidate:
        attention = Attention(tile)
        return AttentionCandidate(attention, attention.suits, min_queries)

    wave = processors * CHUNK  # With this many queries, each SM has one chunk of one head.
    two_heads = Tile(dim=256, heads=2, columns=256, held_strips=8, stages=2)
    return [
        candidate(replace(two_heads, sharers=2), 8 * wave),  # A cluster takes longer to start, but spares L2.
        candidate(two_heads, wave * 7 // 8),  # Most requests have one more chunk than their rows need.
        candidate(Tile(dim=256, columns=256, held_strips=12, stages=3), wave // 4),
        candidate(Tile(dim=256, columns=128, held_strips=16, stages=4)),
        candidate(Tile(dim=96, chunks=3, columns=96, held_strips=6, stages=4)),
    ]
