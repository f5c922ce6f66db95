import pytest
import torch

from depth_completion_ros.models.ops.dispatch import use_reference_ops
from depth_completion_ros.models.ops.neighbors import find_adjacent_rows


@pytest.mark.parametrize("density", [0, 0.2, 1])
@pytest.mark.parametrize("use_reference", [False, True])
def test_adjacent_rows_match_linear_search(density, use_reference):
    mask = (torch.rand(2, 1, 9, 14, generator=torch.Generator().manual_seed(0)) < density).float()
    with use_reference_ops(use_reference):
        columns = (x.mT.flatten(0, 2).tolist() for x in (mask, *find_adjacent_rows(mask)))
    for column, above, below in zip(*columns, strict=True):
        rows = [i for i, is_occupied in enumerate(column) if is_occupied]
        assert above == [max((row for row in rows if row <= i), default=-1) for i in range(len(column))]
        assert below == [min((row for row in rows if row > i), default=-1) for i in range(len(column))]
