import numpy as np
import pytest

from tests.providers.jit.twins import TARGETS, check, check_node, random
from tests.support import parse_model

ONE = TARGETS[:1]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transformation", ["half_pixel", "asymmetric"])
def test_whole_factors_are_traced_once_for_all_image_sizes(mode, transformation):
    graph = f"""g (float[n, 3, h, w] x) => (y) {{
        y = Resize<mode="{mode}", coordinate_transformation_mode="{transformation}">(x, , scales) }}"""
    model = parse_model(graph, scales=np.array([1, 1, 2, 3], np.float32))
    session = check(model, *({"x": random(2, 3, *size)} for size in [(5, 7), (2, 2), (12, 3)]), targets=ONE)
    assert len(session._runner.plans.main.executor.plan.steps[0].program._traces) == 1


@pytest.mark.parametrize("transformation", ["align_corners", "pytorch_half_pixel"])
def test_sizes_from_the_shape_of_another_input(transformation):
    graph = f"""g (float[n, 3, h, w] x, float[n, 3, a, b] like) => (y) {{
        sizes = Shape(like)
        y = Resize<mode="linear", coordinate_transformation_mode="{transformation}">(x, , , sizes) }}"""
    feeds = [{"x": random(2, 3, 5, 7), "like": random(2, 3, *size)} for size in [(10, 14), (11, 3), (1, 7)]]
    feeds[1]["x"][0, 0, 2, 3] = np.inf
    check(parse_model(graph), *feeds, targets=ONE)


def test_fractions_axes_and_old_versions():
    x, scales = random(2, 3, 10, 7), np.array([1, 1, 0.7, 1.5], np.float32)
    check_node("Resize", x, None, scales, constant=[2], mode="cubic", exclude_outside=1, targets=ONE)
    options = {"axes": [3, 2], "keep_aspect_ratio_policy": "not_larger", "nearest_mode": "ceil"}
    check_node("Resize", x.astype(np.int8), None, None, np.array([9, 9]), targets=ONE, **options)
    check_node("Resize", x, scales, constant=[1], opset=10, targets=ONE)
    check_node("Upsample", x, scales.clip(1), constant=[1], opset=9, mode="linear", targets=ONE)
