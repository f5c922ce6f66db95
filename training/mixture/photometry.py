"""Per-sample photometric augmentation: color, exposure, blur, glare and noise."""

import torch
import torch.nn.functional as F
from torch import Tensor

from depth_completion_ros.training.simulator.tensors import BatchRng, get_constant, make_pixel_grid

_LUMA = (0.3, 0.59, 0.11)
_KERNEL_SIZE = 5


def _sample_color_matrix(rand: BatchRng) -> Tensor:
    """Sample (B, 3, 3) matrices that change saturation (sometimes to monochrome), hue and white balance."""
    identity, luma = torch.eye(3, device=rand.device), get_constant(_LUMA, rand.device)
    hue = torch.where(rand.bernoulli(0.3), rand.uniform(-0.8, 0.8), rand.normal(0.08))
    hue_rotation = identity + hue * (identity.roll(1, 1) - identity.roll(-1, 1)) * 0.58
    balanced = torch.lerp(luma.expand(3, 3), hue_rotation, rand.log_uniform(0.6, 1.5))
    balanced = balanced * rand.normal(0.05, (rand.count, 3, 1)).exp()
    return torch.where(rand.bernoulli(0.04), luma, balanced)


def _sample_blur_kernel(rand: BatchRng, is_generated: Tensor) -> Tensor:
    """Sample (B, 5, 5) kernels. Rendered images are always blurred, and real images only sometimes."""
    offsets = torch.arange(_KERNEL_SIZE, device=rand.device) - _KERNEL_SIZE // 2
    sigma = torch.where(is_generated | rand.bernoulli(0.2), rand.uniform(0.42, 0.9), 0.2)
    sigma = torch.where(rand.bernoulli(0.05), rand.uniform(1, 2.5), sigma)

    def make_gaussian(width: Tensor) -> Tensor:
        horizontal = (offsets + is_generated * rand.uniform(-0.4, 0.4)) / (width * rand.uniform(0.9, 1.3))
        vertical = (offsets[:, None] + is_generated * rand.uniform(-0.4, 0.4)) / width
        exponents = -0.5 * (horizontal**2 + vertical**2)
        return torch.softmax(exponents.flatten(1), 1).view_as(exponents)

    sharpening = rand.bernoulli(0.3) * rand.uniform(0, 0.8)
    return (1 + sharpening) * make_gaussian(sigma) - sharpening * make_gaussian(sigma + 0.9)


def augment_photometric(rand: BatchRng, image: Tensor, is_generated: Tensor, blank_fraction: float) -> Tensor:
    """Augment (B, 3, H, W) `image` in 0..255, and return it in 0..1. `is_generated` is (B, 1, 1) bool."""
    count, _, height, width = image.shape
    is_dark = rand.bernoulli(0.08)
    gain = torch.where(is_dark, rand.log_uniform(0.1, 0.5), rand.log_uniform(0.75, 1.4))
    gamma = torch.where(is_generated, rand.log_uniform(0.9, 1.7), rand.log_uniform(0.7, 1.3))
    gain = gain * gamma**0.6  # gamma should raise contrast without darkening
    image = torch.bmm(_sample_color_matrix(rand) * (gain / 255), image.flatten(2)).view(image.shape)
    image = image.clamp_(0, 1.2).pow_(gamma[:, None])

    kernel = _sample_blur_kernel(rand, is_generated)[:, None, None].expand(-1, 3, -1, -1, -1).flatten(0, 1)
    image = F.pad(image, (_KERNEL_SIZE // 2,) * 4, "replicate").flatten(0, 1)[None]
    image = F.conv2d(image, kernel, groups=3 * count).view(count, 3, height, width)

    u, v = make_pixel_grid((height, width), rand.device)
    spread = max(height, width) * rand.log_uniform(0.05, 0.8)
    horizontal = torch.exp(-(((u - width * rand.uniform()) / spread) ** 2))
    vertical = torch.exp(-(((v - height * rand.uniform(-0.2, 0.6)) / spread) ** 2))
    glare = (rand.bernoulli(0.1) * rand.uniform(0.2, 1.2) * horizontal) * vertical
    sigma = torch.where(is_dark, rand.log_uniform(0.005, 0.04), rand.log_uniform(0.001, 0.018))
    image = image.add_(glare.addcmul_(rand.normal(1, (count, height, width)), sigma)[:, None])

    # A failed camera gives a black or saturated image, optionally with a faint residual of the scene.
    is_blank = rand.bernoulli(blank_fraction)
    residual = torch.where(is_blank, rand.bernoulli(0.3) * 0.03, 1)
    offset = is_blank * rand.bernoulli(0.5) * (1 - residual)
    return torch.addcmul(offset[:, None], image, residual[:, None]).clamp_(0, 1)
