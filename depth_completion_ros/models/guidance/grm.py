"""The Guided Refinement Module (GRM): frequency-guided dynamic convolution (FGDC), cross-stage modulation.

Equation numbers are those of the GRM paper.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from depth_completion_ros.models.config import NetworkConfig
from depth_completion_ros.models.layers import Conv
from depth_completion_ros.models.ops.convolution import apply_convolution, generate_taps
from depth_completion_ros.models.ops.dynamic_filter import apply_filter_bank
from depth_completion_ros.models.ops.gates import MAX_LOGIT, compute_gates
from depth_completion_ros.models.ops.wavelet import BANDS, apply_stationary_wavelet, build_band_filters


class FrequencyGuidedConv(nn.Module):
    """FGDC, equations 2 to 8. `literal` is their direct implementation, and `forward` a faster equivalent.

    Filtering is linear in the kernel, so each band is a gated sum of the same filtered maps. A 1x1
    convolution commutes with the wavelet transform, so only the gate logits are transformed.
    Without wavelet gating there is one band, gated by the untransformed image features.
    """

    filters: Tensor | None

    def __init__(self, channels: int, guide_channels: int, config: NetworkConfig) -> None:
        super().__init__()
        self.sizes = sorted(config.kernel_sizes)
        self.filtered_channels = min(channels, config.filtered_channels[0])
        self.band_count = len(BANDS) if config.wavelet_gating else 1
        self.tap_count = sum(size * size for size in self.sizes)
        gates = self.band_count * len(self.sizes)
        filters = build_band_filters(config.wavelet) if config.wavelet_gating else None
        self.register_buffer("filters", filters, persistent=False)
        # One matrix generates the taps and the image's term of the gate logits.
        self.from_guide = nn.Linear(guide_channels, self.tap_count + gates, bias=False)
        self.from_depth = nn.Linear(channels, gates)
        self.mix = Conv(self.band_count * self.filtered_channels, channels, size=1, relu=False)
        self.mix.scale_weights(0.25)
        with torch.no_grad():
            self.from_guide.weight.mul_(0.25)

    def forward(self, depth: Tensor, guide: Tensor) -> Tensor:
        taps, gates = self.compute_taps_and_gates(depth, guide)
        return self.mix(apply_filter_bank(depth[:, : self.filtered_channels], taps, self.sizes, gates), depth)

    def compute_taps_and_gates(self, depth: Tensor, guide: Tensor) -> tuple[Tensor, Tensor]:
        """Return base kernels (N, taps, H, W), and the gates over their sizes (N, bands, sizes, H, W)."""
        generated = generate_taps(guide, self.from_guide.weight)
        taps, from_guide = generated.split([self.tap_count, self.band_count * len(self.sizes)], 1)
        weight = self.from_depth.weight[..., None, None]
        from_depth = apply_convolution(depth, weight, self.from_depth.bias, None, 1, relu=False)
        return taps, compute_gates(from_guide, from_depth, self.filters, self.band_count)

    def literal(self, depth: Tensor, guide: Tensor) -> Tensor:
        """Reference implementation, which builds every sub-band and 7x7 kernel, and unfolds the features."""
        batch_size, _, height, width = depth.shape
        generators, gate_weights = self.from_guide.weight[..., None, None].tensor_split([self.tap_count])
        kernels = []
        for size, weight in zip(self.sizes, generators.split([k * k for k in self.sizes]), strict=True):
            base = F.conv2d(guide, weight).view(batch_size, size, size, height, width)  # (2)
            kernels.append(F.pad(base, [0, 0, 0, 0] + [(7 - size) // 2] * 4).flatten(1, 2))  # (3)
        bands = guide[:, None]
        if self.filters is not None:
            bands = apply_stationary_wavelet(bands, self.filters)  # (4)
        gate_weights = torch.cat([gate_weights, self.from_depth.weight[..., None, None]], 1)
        outputs = []
        weights, biases = gate_weights.chunk(self.band_count), self.from_depth.bias.chunk(self.band_count)
        for band, weight, bias in zip(bands.unbind(1), weights, biases, strict=True):
            logits = F.conv2d(torch.cat([band, depth], 1), weight, bias)
            gate = logits.clamp(-MAX_LOGIT, MAX_LOGIT).softmax(1)  # (5)
            kernel = torch.stack([gate[:, i : i + 1] * base for i, base in enumerate(kernels)]).sum(0)  # (6)
            windows = F.unfold(depth[:, : self.filtered_channels], 7, padding=3)
            windows = windows.view(batch_size, -1, 49, height, width)
            outputs.append((windows * kernel[:, None].to(windows.dtype)).sum(2))  # (7)
        return self.mix.conv(torch.cat(outputs, 1)) + depth  # (8)


class CrossStageModulation(nn.Module):
    """Equations 9 and 10: spatial and channel attention, conditioned on the encoder's features."""

    def __init__(self, channels: int, config: NetworkConfig) -> None:
        super().__init__()
        hidden = max(channels // 4, 16)
        self.compress = Conv(2 * channels, hidden, size=1)
        self.spatial = nn.Linear(hidden, 1) if config.spatial_attention else None
        self.channel = nn.Linear(hidden, channels) if config.channel_attention else None

    def forward(self, refined: Tensor, skip: Tensor) -> Tensor:
        joint = self.compress(torch.cat([refined, skip], 1))
        pixels = joint.flatten(2).transpose(1, 2)
        one = pixels.new_ones(())
        spatial = self.spatial(pixels).sigmoid() if self.spatial else one
        channel = self.channel(pixels.mean(1, keepdim=True)).sigmoid() if self.channel else one
        # On a CPU, an outer product is several times faster as a matrix product than by broadcasting.
        attention = spatial.expand(*pixels.shape[:2], 1) @ channel.expand(len(pixels), 1, refined.shape[1])
        return refined.addcmul(refined, attention.unflatten(1, refined.shape[2:]).permute(0, 3, 1, 2))


class GuidedRefinement(nn.Module):
    """Equation 1: FGDC followed by cross-stage modulation."""

    def __init__(self, channels: int, guide_channels: int, config: NetworkConfig) -> None:
        super().__init__()
        self.fgdc = FrequencyGuidedConv(channels, guide_channels, config) if config.kernel_sizes else None
        has_modulation = config.spatial_attention or config.channel_attention
        self.modulation = CrossStageModulation(channels, config) if has_modulation else None

    def forward(self, depth: Tensor, guide: Tensor, skip: Tensor) -> Tensor:
        if self.fgdc is not None:
            depth = self.fgdc(depth, guide)
        return depth if self.modulation is None else self.modulation(depth, skip)

    def visualize_guidance(self, depth: Tensor, guide: Tensor) -> dict[str, Tensor]:
        """Return each band's gates as an RGB image (N, 3, H, W), with red for the smallest kernel."""
        if self.fgdc is None:
            return {}
        gates = self.fgdc.compute_taps_and_gates(depth, guide)[1]
        gates = F.pad(gates, [0, 0, 0, 0, 0, 3 - gates.shape[2]])
        names = [f"gate {band}" for band in BANDS] if self.fgdc.band_count > 1 else ["gate"]
        return dict(zip(names, gates.unbind(1), strict=True))
