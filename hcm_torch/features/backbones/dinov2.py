"""DINOv2 (Oquab et al., 2023), optionally with register tokens (Darcet et al., 2024), for inference.

The features equal those of `transformers.Dinov2Model` and `Dinov2WithRegistersModel`. Unlike those, this network can
run on a subset of the patches, and needs no import of `transformers`.
"""

import math
import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcm_torch.errors import HcmError
from hcm_torch.features.backbones.weights import SUPPORTED_MODELS, PretrainedWeights

HEAD_WIDTH = 64  # Features per attention head, in every size of DINOv2.
MLP_RATIO = 4
LAYER_NORM_EPSILON = 1e-6
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# Substitutions, applied in order, from the parameter names of `transformers` to those of `Dinov2`.
_PARAMETER_RENAMES = (
    (r"^embeddings\.patch_embeddings\.projection\.", "patch_embedding."),
    (r"^embeddings\.", ""),
    (r"^encoder\.layer\.", "blocks."),
    (r"^layernorm\.", "norm."),
    (r"\.attention\.attention\.", ".attention."),
    (r"\.output\.dense\.", ".output."),
    (r"\.mlp\.", "."),
    (r"\.lambda1$", ""),
)


class SelfAttention(nn.Module):
    """Multi-head scaled dot-product self-attention over tokens [n, token, width]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = (
            projection(tokens).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2)  # [n, head, token, HEAD_WIDTH]
            for projection in (self.query, self.key, self.value)
        )
        if query.is_cuda or query.dtype == torch.float32:
            attended = F.scaled_dot_product_attention(query, key, value)
        else:  # In bfloat16 on a CPU, explicit matrix products take half the time of the fused kernel.
            attended = (query * HEAD_WIDTH**-0.5 @ key.mT).softmax(-1) @ value
        return self.output(attended.transpose(1, 2).flatten(2))


class TransformerBlock(nn.Module):
    """Pre-norm transformer block with LayerScale, over tokens [n, token, width]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, LAYER_NORM_EPSILON)
        self.attention = SelfAttention(width)
        self.layer_scale1 = nn.Parameter(torch.empty(width))
        self.norm2 = nn.LayerNorm(width, LAYER_NORM_EPSILON)
        self.fc1 = nn.Linear(width, MLP_RATIO * width)
        self.fc2 = nn.Linear(MLP_RATIO * width, width)
        self.layer_scale2 = nn.Parameter(torch.empty(width))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = torch.addcmul(tokens, self.attention(self.norm1(tokens)), self.layer_scale1)
        hidden = F.gelu(self.fc1(self.norm2(tokens)))
        return torch.addcmul(tokens, self.fc2(hidden), self.layer_scale2)


class Dinov2(nn.Module):
    """Vision transformer that concatenates the L2-normalized patch tokens after each of `output_blocks`.

    Blocks are numbered from 1. `position_count` includes the class token.
    """

    def __init__(
        self,
        width: int,
        block_count: int,
        patch_size: int,
        position_count: int,
        register_count: int,
        output_blocks: tuple[int, ...],
    ) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.output_blocks = output_blocks
        self.patch_embedding = nn.Linear(3 * patch_size**2, width)
        self.cls_token = nn.Parameter(torch.empty(1, 1, width))
        self.register_tokens = nn.Parameter(torch.empty(1, register_count, width))
        self.position_embeddings = nn.Parameter(torch.empty(1, position_count, width))
        self.pixel_mean = nn.Buffer(torch.empty(3, 1, 1))
        self.pixel_std = nn.Buffer(torch.empty(3, 1, 1))
        self.blocks = nn.ModuleList(TransformerBlock(width) for _ in range(block_count))
        self.norm = nn.LayerNorm(width, LAYER_NORM_EPSILON)
        self._positions: dict[tuple[tuple[int, int], torch.device], Tensor] = {}

    def forward(self, rgb: Tensor, patch_indices: Tensor | None = None) -> Tensor:
        """Return float32 features [n, feature, H / patch_size, W / patch_size] of `rgb` [n, 3, H, W] in [0, 1].

        With row-major `patch_indices` [n, k], only those patches enter the transformer; the others' features are 0.
        """
        grid_size = (rgb.shape[2] // self.patch_size, rgb.shape[3] // self.patch_size)
        prefix_tokens, patch_tokens = self._embed_patches(rgb, grid_size)
        if patch_indices is not None:
            patch_tokens = patch_tokens.gather(1, patch_indices[..., None].expand(-1, -1, patch_tokens.shape[2]))
        tokens = torch.cat([prefix_tokens, patch_tokens], 1).to(self.norm.weight.dtype)

        outputs = []
        for block_number in range(1, max(self.output_blocks) + 1):
            tokens = self.blocks[block_number - 1](tokens)
            if block_number in self.output_blocks:
                outputs.append(F.normalize(self.norm(tokens)[:, prefix_tokens.shape[1] :].float(), dim=2))
        features = torch.cat(outputs, 2)

        if patch_indices is not None:
            dense_features = features.new_zeros(len(rgb), math.prod(grid_size), features.shape[2])
            features = dense_features.scatter_(1, patch_indices[..., None].expand_as(features), features)
        return features.mT.unflatten(2, grid_size)

    def _embed_patches(self, rgb: Tensor, grid_size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Return the class and register tokens [n, 1 + register, width] and the patch tokens [n, patch, width]."""
        patches = F.pixel_unshuffle((rgb - self.pixel_mean) / self.pixel_std, self.patch_size).flatten(2).mT
        patch_tokens = self.patch_embedding(patches.to(self.patch_embedding.weight.dtype).contiguous())
        prefix_tokens = torch.cat([self.cls_token + self.position_embeddings[:, :1], self.register_tokens], 1)
        return prefix_tokens.expand(len(rgb), -1, -1), patch_tokens + self._get_positions(grid_size)

    def _get_positions(self, grid_size: tuple[int, int]) -> Tensor:
        """Return the position embeddings [1, patch, width], which are interpolated once for each `grid_size`."""
        key = (grid_size, self.position_embeddings.device)
        if key not in self._positions:
            side = math.isqrt(self.position_embeddings.shape[1] - 1)
            grid = self.position_embeddings[:, 1:].mT.unflatten(2, (side, side))
            has_registers = self.register_tokens.shape[1] > 0  # Only those models were trained with antialiasing.
            self._positions[key] = F.interpolate(grid, grid_size, mode="bicubic", antialias=has_registers).flatten(2).mT
        return self._positions[key]


def select_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` computes it natively, else float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):  # The query concerns the current device.
            is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()  # torch 2.11 has no public query.
    return torch.bfloat16 if is_native else torch.float32


def build_dinov2(
    weights: PretrainedWeights, output_blocks: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> Dinov2:
    """Create a frozen network that computes in `dtype`. Raises HcmError unless every tensor matches a parameter."""
    try:
        network = _load_network(weights, output_blocks)
    except ValueError as error:
        raise HcmError(
            f"evidence.backbone={weights.name} is not a supported DINOv2 architecture: {error}. "
            f"Supported models: {', '.join(SUPPORTED_MODELS)}"
        ) from None
    if not output_blocks or not all(1 <= number <= len(network.blocks) for number in output_blocks):
        raise HcmError(
            f"evidence.blocks={list(output_blocks)} is out of range: {weights.name} has blocks 1 to "
            f"{len(network.blocks)}"
        )

    network.to(device, torch.float32)  # Pixel statistics and position embeddings stay in float32.
    for module in network.children():
        module.to(dtype)
    network.cls_token.data = network.cls_token.data.to(dtype)
    return network.requires_grad_(False).eval()


def _load_network(weights: PretrainedWeights, output_blocks: tuple[int, ...]) -> Dinov2:
    """Infer the network's size from the tensors and load them strictly. Raises ValueError on any mismatch."""
    state = {_rename_parameter(name): tensor for name, tensor in weights.tensors.items()}
    state.pop("mask_token", None)  # Used only in training.
    try:
        width, _, patch_size, _ = state["patch_embedding.weight"].shape
        _, position_count, _ = state["position_embeddings"].shape
    except KeyError as error:
        raise ValueError(f"the tensor {error} is missing") from None
    _check_config(weights, width)

    state["patch_embedding.weight"] = state["patch_embedding.weight"].flatten(1)
    state["pixel_mean"] = torch.tensor(IMAGENET_MEAN, dtype=torch.float32).view(3, 1, 1)
    state["pixel_std"] = torch.tensor(IMAGENET_STD, dtype=torch.float32).view(3, 1, 1)
    register_count = state.setdefault("register_tokens", torch.empty(1, 0, width)).shape[1]
    block_count = len({name.split(".")[1] for name in state if name.startswith("blocks.")})
    with torch.device("meta"):  # Skips random initialization, which would advance the global generator.
        network = Dinov2(width, block_count, patch_size, position_count, register_count, output_blocks)

    expected_shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    actual_shapes = {name: tensor.shape for name, tensor in state.items()}
    if mismatches := sorted({name for name, _ in expected_shapes.items() ^ actual_shapes.items()}):
        raise ValueError(f"{len(mismatches)} tensors are missing, unexpected or misshapen, such as {mismatches[0]}")
    network.load_state_dict(state, assign=True)
    return network


def _rename_parameter(name: str) -> str:
    for pattern, replacement in _PARAMETER_RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _check_config(weights: PretrainedWeights, width: int) -> None:
    """Check the hyperparameters that the tensors' shapes do not reveal."""
    if width % HEAD_WIDTH:
        raise ValueError(f"hidden_size={width} is not a multiple of {HEAD_WIDTH}")
    expected = {"num_attention_heads": width // HEAD_WIDTH, "hidden_act": "gelu", "layer_norm_eps": LAYER_NORM_EPSILON}
    for key, value in expected.items():
        if weights.config.get(key, value) != value:
            raise ValueError(f"config.json has {key}={weights.config[key]}, expected {value}")
