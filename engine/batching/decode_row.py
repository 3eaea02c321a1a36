"""What one sequence does in one decode step."""

from typing import NamedTuple

MAX_PROMPT_SEGMENTS = 3  # the system prefix, the state and the question; each may end in a partly filled page


class DecodeRow(NamedTuple):
    sequence_id: int  # Ids start at 1. The rows that pad a batch have id 0.
    step: int  # how many steps the sequence has already run
    slot: int  # where its DeltaNet state is
    position: int
    key_row: int  # where in the KV cache this token's key and value go
    pages: int  # how many of the sequence's pages it attends to
    draw: int  # the random number that samples its next token
