import numpy as np
import pytest
import pywt
import torch

from depth_completion_ros.errors import InputError
from depth_completion_ros.models.ops.wavelet import apply_stationary_wavelet, build_band_filters


@pytest.mark.parametrize("name", ["haar", "db2", "sym4", "bior2.2"])
def test_transform_matches_pywavelets(name):
    image = np.random.default_rng(0).normal(size=(12, 18)).astype(np.float32)
    ((low, details),) = pywt.swt2(image, name, level=1)
    bands = apply_stationary_wavelet(torch.tensor(image)[None, None, None], build_band_filters(name))
    np.testing.assert_allclose(bands[0, :, 0], np.stack([low, *details]), atol=1e-5)


def test_transform_is_periodic_for_odd_sizes():
    """PyWavelets accepts only even sizes, so its input is two periods."""
    image = np.random.default_rng(1).normal(size=(5, 7)).astype(np.float32)
    ((low, details),) = pywt.swt2(np.tile(image, (2, 2)), "haar", level=1)
    bands = apply_stationary_wavelet(torch.tensor(image)[None, None, None], build_band_filters("haar"))
    np.testing.assert_allclose(bands[0, :, 0], np.stack([low, *details])[:, :5, :7], atol=1e-5)


def test_unknown_wavelet_error_names_the_wavelet():
    with pytest.raises(InputError, match="'morl'"):
        build_band_filters("morl")
