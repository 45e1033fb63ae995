"""Rotary position embeddings."""

import numpy as np
import pytest

from refrt.errors import InvalidModelError
from tests.ops.contrib.peer import agree, floats, ours, rng
from tests.ops.tensors import refused


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    ids = np.array([[0, 1, 2], [5, 3, 9]])
    agree("RotaryEmbedding", floats(2, 3, 16), ids, *floats(2, 10, 4), interleaved=interleaved)
    agree("RotaryEmbedding", floats(2, 2, 3, 8), np.array([4]), *floats(2, 10, 4), interleaved=interleaved)
    agree(
        "RotaryEmbedding",
        floats(2, 3, 16),
        ids,
        *floats(2, 10, 2),
        interleaved=interleaved,
        num_heads=2,
        rotary_embedding_dim=4,
    )


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize("sections", [[4, 2, 2], [1, 4, 3], [8, 0, 0]])
def test_multimodal_positions(layout, sections):
    rest, options = (rng.integers(0, 9, (3, 2, 3)), *floats(2, 9, 8)), {"mrope_section": sections, "num_heads": 2}
    agree("MRotaryEmbedding", floats(2, 3, 32), *rest, mrope_layout=layout, interleaved=layout, **options)
    agree("MRotaryEmbedding", floats(2, 2, 3, 24), *rest, mrope_layout=layout, rotary_embedding_dim=16, **options)


def test_sections_must_cover_the_frequencies():
    with refused("must share 4 frequencies", InvalidModelError):
        ours("MRotaryEmbedding", floats(1, 1, 8), np.zeros((3, 1, 1), int), *floats(2, 9, 4), mrope_section=[1, 1, 1])
