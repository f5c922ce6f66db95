import numpy as np
import pytest
import torch

from depth_completion_ros.geometry.returns import Returns
from depth_completion_ros.inference.postprocessing.masking import mask_depth, postprocess_maps
from depth_completion_ros.inference.preprocessing.network_input import preprocess_frame
from depth_completion_ros.inference.preprocessing.roi import select_roi


@pytest.fixture
def inputs():
    sparse = np.zeros((30, 40), np.float32)
    sparse[::4, ::3] = 10
    returns = Returns.from_depth_map(sparse)
    return preprocess_frame(
        np.zeros((30, 40, 3), np.uint8), returns, select_roi(returns, 1, False, None, None)
    )


@pytest.fixture
def maps():
    rng = np.random.default_rng(0)
    return rng.uniform(7, 12, (2, 30, 40)).astype("f4"), rng.uniform(-0.2, 0.6, (30, 40)).clip(0).astype("f4")


@pytest.mark.parametrize("min_confidence", [0, 0.05, 0.15, 0.4, 1])
def test_export_masking_equals_host_masking(inputs, maps, min_confidence):
    expected = postprocess_maps(maps, inputs, min_confidence)
    actual = mask_depth(*map(torch.tensor, (*maps[0], maps[1], inputs.sparse, min_confidence)))
    np.testing.assert_array_equal(torch.stack(actual), expected)


def test_pixels_outside_valid_mask_are_masked_even_with_a_return(inputs, maps):
    valid_mask = np.tile(np.arange(40) >= 10, (30, 1))
    depth, dense, confidence = postprocess_maps(maps, inputs, 0.15, valid_mask)
    assert np.isnan(depth[:, :10]).all() and not confidence[:, :10].any() and np.isfinite(dense).all()
    np.testing.assert_array_equal(depth[:, 10:], postprocess_maps(maps, inputs, 0.15)[0][:, 10:])


@pytest.mark.parametrize("min_confidence", [0, 0.05, 0.3, 1])
def test_estimate_replaces_a_return_only_if_it_is_certain_and_passes_min_confidence(
    inputs, maps, min_confidence
):
    depth, _, confidence = postprocess_maps(maps, inputs, min_confidence)
    is_return = inputs.sparse > 0
    is_replaced = is_return & (maps[0][0] < 9.2) & (maps[1] >= max(min_confidence, 0.15))
    assert is_replaced.any() == (min_confidence < 1)
    np.testing.assert_array_equal(depth[is_return], np.where(is_replaced, maps[0][0], 10)[is_return])
    np.testing.assert_array_equal(confidence[is_return], np.where(is_replaced, maps[1], 1)[is_return])


def test_upsampling_creates_no_confidence_between_the_bands(inputs):
    returns = inputs.source_returns
    inputs = preprocess_frame(inputs.source_image, returns, select_roi(returns, 0.4, False, None, None))
    bands = np.float32([0, 0.01, 0.12, 0.6])
    confidence = np.random.default_rng(1).choice(bands, inputs.roi.size)
    depths = np.full((2, *inputs.roi.size), 10, np.float32)
    assert set(postprocess_maps((depths, confidence), inputs, 0.05)[2].flat) == {*bands, 1}
