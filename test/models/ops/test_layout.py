import pytest
import torch
import torch.nn.functional as F

from depth_completion_ros.models.ops.dispatch import use_reference_ops
from depth_completion_ros.models.ops.layout import add_upsampled, pack_features, pixel_shuffle


@pytest.fixture(autouse=True, params=["kernel", "reference"])
def implementation(request):
    torch.manual_seed(0)
    with torch.no_grad(), use_reference_ops(request.param == "reference"):
        yield


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def dtype(request):
    return request.param


@pytest.fixture(params=[torch.contiguous_format, torch.channels_last])
def layout(request):
    return request.param


@pytest.mark.parametrize("stride", [1, 2])
def test_pack_features_orders_phases_then_coarse_maps_then_zeros(stride, dtype, layout):
    fine = torch.randn(2, 3, 6, 10).contiguous(memory_format=layout)
    coarse = torch.randn(2, 2, 6 // stride, 10 // stride)
    packed = pack_features(fine, coarse, stride, torch.empty(4, 16, 3, 3, dtype=dtype, memory_format=layout))
    expected = torch.cat([F.pixel_unshuffle(fine, stride), coarse], 1).to(dtype)
    torch.testing.assert_close(packed[:, : expected.shape[1]], expected)
    assert packed.shape[1] == 16 and not packed[:, expected.shape[1] :].any()


@pytest.mark.parametrize("stride", [1, 2])
def test_pixel_shuffle_matches_torch(stride, dtype, layout):
    x = torch.randn(2, 12, 3, 5).to(dtype, memory_format=layout)
    assert torch.equal(pixel_shuffle(x, stride), F.pixel_shuffle(x, stride))


def test_add_upsampled_matches_nearest_interpolation(dtype, layout):
    coarse, fine = (torch.randn(2, 16, 3 * k, 5 * k).to(dtype, memory_format=layout) for k in (1, 2))
    torch.testing.assert_close(add_upsampled(coarse, fine), F.interpolate(coarse, scale_factor=2.0) + fine)
