"""The vision tower, which turns patches into the decoder's embeddings. Each picture attends only to itself.

Heads and the MLP are padded with zeros at load (72 to 96 and 4,304 to 4,352 at 27B), so that the decoder's kernels
serve here too. The zeros add nothing to any sum.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from oneread.engine.media.picture import MAX_PATCHES, MERGE
from oneread.engine.media.pixels import in_token_order, patches
from oneread.engine.resumable import Resumable
from oneread.ops.tables import Batch, Rows
from oneread.ops.types import KVCache, Rotary
from oneread.platforms import Platform

from .layers import LayerNorm
from .linear import Linear
from .vision_config import VisionConfig
from .weights import Weights, within

EPS = 1e-6
GEMM_DEPTH = 64  # A projection's input width must be a multiple of this.
PATCHES_PER_TOKEN = MERGE**2


class Block:
    def __init__(self, weights: Weights, rotary: Rotary, config: VisionConfig, platform: Platform) -> None:
        def pad_heads(name: str, dim: int) -> Tensor:
            # Each half of a head is padded separately, because RoPE pairs one half with the other.
            return _padded(weights(name), dim, config.head_dim // 2, config.padded_head_dim // 2)

        def pad_inner(name: str, dim: int) -> Tensor:
            inner = config.intermediate_size
            return _padded(weights(name), dim, inner, inner + -inner % GEMM_DEPTH)

        self.norm1 = LayerNorm(within(weights, "norm1."), EPS, platform)
        self.norm2 = LayerNorm(within(weights, "norm2."), EPS, platform)
        self.qkv = Linear(pad_heads("attn.qkv.weight", 0), platform, pad_heads("attn.qkv.bias", 0))
        self.out = Linear(pad_heads("attn.proj.weight", 1), platform, weights("attn.proj.bias"))
        self.up = Linear(pad_inner("mlp.linear_fc1.weight", 0), platform, pad_inner("mlp.linear_fc1.bias", 0))
        self.down = Linear(pad_inner("mlp.linear_fc2.weight", 1), platform, weights("mlp.linear_fc2.bias"))
        self.rotary = rotary
        self.kernels = platform.kernels
        self.heads = config.num_heads
        self.scale = config.head_dim**-0.5

    def forward(self, h: Tensor, batch: Batch[Tensor]) -> None:
        [micro_batch] = batch.micro_batches
        rows = micro_batch.rows
        q, k, v = self.qkv(self.norm1(h, rows), rows).unflatten(1, (3, self.heads, -1)).unbind(1)
        kv = KVCache(*(k.new_empty(self.heads, len(h), k.shape[2]) for _ in range(2)))
        q = self.kernels.rope(q, k, v, None, self.rotary, kv, micro_batch)
        self.out.add_to(h, self.kernels.attention(q, kv, None, self.scale, batch.spans, rows).flatten(1), rows)
        self.down.add_to(h, self.up(self.norm2(h, rows), rows, "gelu_tanh"), rows)


class VisionTower:
    def __init__(self, weights: Weights, config: VisionConfig, platform: Platform) -> None:
        def linear(name: str) -> Linear:
            return Linear(weights(f"{name}.weight").flatten(1), platform, weights(f"{name}.bias"))

        self.config = config
        self.platform = platform
        # This is a linear layer, because a Conv3d would search for a kernel at each new size.
        self.patch_embedding = linear("patch_embed.proj")
        table = weights("pos_embed.weight").float().view(1, config.table_side, config.table_side, -1)
        self.position_table = table.permute(0, 3, 1, 2)
        rotary = _rotary_tables(config, platform.device.torch_device)
        self.blocks = [Block(within(weights, f"blocks.{i}."), rotary, config, platform) for i in range(config.depth)]
        self.norm = LayerNorm(within(weights, "merger.norm."), EPS, platform)
        self.merge = linear("merger.linear_fc1")
        self.project = linear("merger.linear_fc2")

    def forward(self, pictures: Sequence[Tensor], batch: Batch[Tensor]) -> Resumable[Tensor]:
        """Encode pictures, which are uint8 frames. Their patches are the rows of the batch's one micro-batch.

        The result has a row of the decoder's width for each token. It may pause after each block.
        """
        h = self.position_table.new_empty(batch.row_capacity, self.config.hidden_size)
        self.embed(pictures, h, batch)
        for block in self.blocks:
            block.forward(h, batch)
            yield
        return self.tokens(h, batch)

    def embed(self, pictures: Sequence[Tensor], h: Tensor, batch: Batch[Tensor]) -> None:
        """Write the patches' embeddings to h, which is the fp32 residual stream."""
        side = self.config.patch_size
        x = self.platform.empty(len(h), self.patch_embedding.inputs)
        end = 0
        for frames in pictures:
            grid = frames.shape[1] // side, frames.shape[2] // side
            start = end
            end = end + grid[0] * grid[1]
            position_embeddings = F.interpolate(self.position_table, grid, mode="bilinear", align_corners=True)
            x[start:end] = patches(frames)
            h[start:end] = in_token_order(position_embeddings[0].permute(1, 2, 0))
        self.patch_embedding.add_to(h, x, batch.micro_batches[0].rows)

    def tokens(self, h: Tensor, batch: Batch[Tensor]) -> Tensor:
        """Merge the last block's patches into tokens."""
        rows = batch.micro_batches[0].rows
        tokens = Rows(rows.count // PATCHES_PER_TOKEN, rows.chunks // PATCHES_PER_TOKEN)
        merged = self.norm(h, rows).view(-1, PATCHES_PER_TOKEN * self.config.hidden_size)
        return self.project(self.merge(merged, tokens, "gelu_erf"), tokens)

    def work(self, rows: int) -> int:
        """The bytes that the blocks multiply by rows, if all are of one picture: weights, keys and values."""
        config = self.config
        heads_width = config.num_heads * config.padded_head_dim
        weights = config.hidden_size * (4 * heads_width + 2 * config.intermediate_size)
        return rows * config.depth * (weights + 2 * rows * heads_width) * self.platform.dtype.itemsize


def _padded(tensor: Tensor, dim: int, size: int, padded_size: int) -> Tensor:
    """Pad each group of `size` entries along `dim` with zeros, up to `padded_size`."""
    groups = tensor.movedim(dim, -1).unflatten(-1, (-1, size))
    return F.pad(groups, (0, padded_size - size)).flatten(-2).movedim(-1, dim)


def _rotary_tables(config: VisionConfig, device: torch.device) -> Rotary:
    """Build 2D RoPE's tables. Half of a head's pairs rotate with the patch's row, and half with its column."""
    quarter = config.head_dim // 4
    padding = (0, config.padded_head_dim // 2 - 2 * quarter)
    frequencies = F.pad((1.0 / config.rope_theta ** (torch.arange(quarter) / quarter)).repeat(2), padding)
    axes = F.pad(torch.tensor([1, 2], dtype=torch.int32).repeat_interleave(quarter), padding)
    angles = torch.arange(MAX_PATCHES, device=device)[:, None] * frequencies.to(device)
    return Rotary(angles.cos(), angles.sin(), axes.to(device))
