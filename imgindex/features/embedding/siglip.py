"""The SigLIP image and text encoders as ONNX graphs. Activations have the shape (tokens, width)."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from imgindex.features.embedding.checkpoint import Checkpoint, EncoderConfig
from imgindex.features.embedding.graph_builder import GraphBuilder, Operand

# Of 12 schedules tried on SigLIP 2 base, a single merge after the fifth of its 12 attention blocks had the
# best worst-case cosine to float32 among those that doubled its AVX2 rate. One layer earlier is far worse.
MERGE_DEPTH_FRACTION = 0.4
MERGED_TOKEN_FRACTION = 1 / 3


@dataclass(frozen=True)
class Variant:
    """The approximations that a graph makes for speed."""

    name: str
    is_quantized: bool = False
    merges_tokens: bool = False


class _Transformer:
    """Adds the layers whose tensors in `checkpoint` start with `prefix` to `graph`.

    Each method takes the name of a node's output, and returns the name of its own.
    """

    def __init__(
        self, graph: GraphBuilder, checkpoint: Checkpoint, prefix: str, config: EncoderConfig
    ) -> None:
        self.graph, self.checkpoint, self.prefix, self.config = graph, checkpoint, prefix, config
        self.head_width = config.hidden_size // config.num_attention_heads
        self.attention_bias: str | None = None  # the log of each token's patch count, once tokens are merged

    def read_tensor(self, key: str) -> np.ndarray:
        """Return the tensor `key`, relative to the prefix."""
        return self.checkpoint.read_tensor(f"{self.prefix}.{key}")

    def add_norm(self, tokens: str, key: str) -> str:
        """Apply the layer normalization `key` to `tokens`."""
        scale, bias = self.read_tensor(f"{key}.weight"), self.read_tensor(f"{key}.bias")
        epsilon = self.config.layer_norm_eps
        return self.graph.add_node("LayerNormalization", tokens, scale, bias, epsilon=epsilon)

    def add_linear(self, tokens: str, *keys: str, is_quantized: bool = False) -> str:
        """Apply the linear layers `keys` to `tokens` as one product, in int8 if `is_quantized`."""
        weights, bias = (
            np.concatenate([self.read_tensor(f"{key}.{part}") for key in keys]) for part in ("weight", "bias")
        )
        return self.graph.add_linear(tokens, weights.T, bias, is_quantized)

    def add_softmax(self, scores: str) -> str:
        """Turn attention `scores` into weights, in which a merged token counts once for each patch."""
        if self.attention_bias:
            scores = self.graph.add_node("Add", scores, self.attention_bias)
        return self.graph.add_node("Softmax", scores)

    def add_attention(self, tokens: str, layer: str, is_quantized: bool) -> str:
        """Apply the residual self-attention block of `layer` to `tokens`, in int8 if `is_quantized`."""
        node = self.graph.add_node
        normalized = self.add_norm(tokens, f"{layer}.layer_norm1")
        projection_keys = (f"{layer}.self_attn.{part}_proj" for part in "qkv")
        projected = self.add_linear(normalized, *projection_keys, is_quantized=is_quantized)
        heads = node("Transpose", node("Reshape", projected, [0, -1, self.head_width]), perm=[1, 0, 2])
        queries, keys, values = self.graph.add_multi_output_node("Split", 3, heads, num_outputs=3)
        scores = node("com.microsoft.FusedMatMul", queries, keys, transB=1, alpha=self.head_width**-0.5)
        heads = node("MatMul", self.add_softmax(scores), values)
        attended = node("Reshape", node("Transpose", heads, perm=[1, 0, 2]), [0, -1])
        update = self.add_linear(attended, f"{layer}.self_attn.out_proj", is_quantized=is_quantized)
        return node("Add", tokens, update)

    def add_mlp(self, tokens: str, layer: str, is_quantized: bool, norm: str = "layer_norm2") -> str:
        """Apply the residual block of `layer`'s `norm` and MLP to `tokens`, in int8 if `is_quantized`."""
        normalized = self.add_norm(tokens, f"{layer}.{norm}")
        hidden = self.add_linear(normalized, f"{layer}.mlp.fc1", is_quantized=is_quantized)
        activated = self.graph.add_node("com.microsoft.FastGelu", hidden)
        update = self.add_linear(activated, f"{layer}.mlp.fc2", is_quantized=is_quantized)
        return self.graph.add_node("Add", tokens, update)

    def add_token_merge(self, tokens: str, layer: str, token_count: int) -> str:
        """Average the most redundant of the `token_count` `tokens` into their nearest neighbors.

        This is bipartite token merging: each even token is matched with an odd one, by the cosine of the
        inputs to `layer`'s MLP, and the closest matches are merged.
        """
        node, multi_output_node = self.graph.add_node, self.graph.add_multi_output_node
        even, odd = np.arange(0, token_count, 2), np.arange(1, token_count, 2)
        merge_count = int(token_count * MERGED_TOKEN_FRACTION)
        directions = node("LpNormalization", self.add_norm(tokens, f"{layer}.layer_norm2"))
        cosines = node("Gemm", node("Gather", directions, even), node("Gather", directions, odd), transB=1)
        _, ranking = multi_output_node("TopK", 2, node("ReduceMax", cosines, [1], keepdims=0), [len(even)])
        merged, unmerged = multi_output_node("Split", 2, ranking, [merge_count, len(even) - merge_count])
        targets = node("Gather", node("ArgMax", cosines, axis=1), merged)

        def sum_matches(rows: Operand) -> str:
            """Add each merged token's row of `rows` to its target's, and drop it."""
            even_rows, odd_rows = node("Gather", rows, even), node("Gather", rows, odd)
            sums = node("ScatterND", odd_rows, targets, node("Gather", even_rows, merged), reduction="add")
            return node("Concat", node("Gather", even_rows, unmerged), sums, axis=0)

        patch_counts = sum_matches(np.ones((token_count, 1), np.float32))
        self.attention_bias = node("Reshape", node("Log", patch_counts), [-1])
        return node("Div", sum_matches(tokens), patch_counts)

    def add_attention_pooling(self, tokens: str) -> str:
        """Pool `tokens` into one row, by attention from the head's learned query.

        The query is constant, so it is folded into the key weights, and values are projected after pooling.
        """
        node, width = self.graph.add_node, self.config.hidden_size
        weights = self.read_tensor("head.attention.in_proj_weight").reshape(3, -1, self.head_width, width)
        biases = self.read_tensor("head.attention.in_proj_bias").reshape(3, -1, self.head_width)
        queries = (weights[0] @ self.read_tensor("head.probe").ravel() + biases[0]) * self.head_width**-0.5
        scores = node("Gemm", np.einsum("hd,hdw->hw", queries, weights[1]), tokens, transB=1)
        pooled = node("Reshape", node("MatMul", self.add_softmax(scores), tokens), [-1, 1, width])
        values = node("Reshape", node("MatMul", pooled, weights[2].mT), [1, width])
        return self.add_linear(node("Add", values, biases[2].ravel()), "head.attention.out_proj")


def add_image_encoder(graph: GraphBuilder, checkpoint: Checkpoint, variant: Variant) -> str:
    """Add `variant` of `checkpoint`'s encoder of uint8 (side, side, 3) to `graph`. Return its output."""
    node, config = graph.add_node, checkpoint.config.vision
    model = _Transformer(graph, checkpoint, "vision_model", config)
    patch_side, grid_side = config.patch_size, config.image_size // config.patch_size
    pixels = node("Slice", "input", [0, 0], [grid_side * patch_side] * 2)  # partial patches are unused
    pixels = node("Sub", node("Cast", pixels, to=TensorProto.FLOAT), checkpoint.config.pixel_mean)
    pixels = node("Div", pixels, checkpoint.config.pixel_std)
    grid = node(
        "Transpose", node("Reshape", pixels, [grid_side, patch_side, grid_side, -1]), perm=[0, 2, 1, 3]
    )
    kernel = model.read_tensor("embeddings.patch_embedding.weight").transpose(2, 3, 1, 0)
    bias = model.read_tensor("embeddings.patch_embedding.bias")
    bias = bias + model.read_tensor("embeddings.position_embedding.weight")
    patches = node("Reshape", grid, [grid_side**2, -1])
    tokens = node("Gemm", patches, kernel.reshape(-1, config.hidden_size), bias)
    for index in range(config.num_hidden_layers):
        layer = f"encoder.layers.{index}"
        tokens = model.add_attention(tokens, layer, variant.is_quantized)
        if variant.merges_tokens and index == int(config.num_hidden_layers * MERGE_DEPTH_FRACTION):
            tokens = model.add_token_merge(tokens, layer, grid_side**2)
        tokens = model.add_mlp(tokens, layer, variant.is_quantized)
    pooled = model.add_attention_pooling(model.add_norm(tokens, "post_layernorm"))
    return node("LpNormalization", model.add_mlp(pooled, "head", is_quantized=False, norm="layernorm"))


def add_text_encoder(graph: GraphBuilder, checkpoint: Checkpoint, variant: Variant) -> str:
    """Add `variant` of `checkpoint`'s encoder of token embeddings to `graph`. Return its output."""
    node, config = graph.add_node, checkpoint.config.text
    model = _Transformer(graph, checkpoint, "text_model", config)
    tokens = node("Add", "input", model.read_tensor("embeddings.position_embedding.weight"))
    for index in range(config.num_hidden_layers):
        layer = f"encoder.layers.{index}"
        tokens = model.add_attention(tokens, layer, variant.is_quantized)
        if index == config.num_hidden_layers - 1:  # only the last token's output is used
            tokens = node("Gather", tokens, [-1])
        tokens = model.add_mlp(tokens, layer, variant.is_quantized)
    return node("LpNormalization", model.add_linear(model.add_norm(tokens, "final_layer_norm"), "head"))
