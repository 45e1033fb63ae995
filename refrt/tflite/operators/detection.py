"""Non-maximum suppression, and the custom operator with which SSD models end."""

import numpy as np

from refrt.errors import InvalidModelError, UnsupportedError
from refrt.tflite.call import TfliteCall
from refrt.tflite.flatbuffer import flexbuffer_numbers
from refrt.tflite.graph import Term
from refrt.tflite.operand import Operand, expect
from refrt.tflite.operators.registry import lowers
from refrt.tflite.quantized import real

_REQUIRED = (
    *("max_detections", "max_classes_per_detection", "num_classes", "nms_score_threshold", "nms_iou_threshold"),
    *("y_scale", "x_scale", "h_scale", "w_scale"),
)


def _suppress(boxes: Term, scores: Term, most: Term, overlap: Term, threshold: Term) -> tuple[Term, Term]:
    """The class and the box of each survivor, for boxes [N, 4] and scores [classes, N]."""
    limits = (value.reshape(1) for value in (most, overlap, threshold))
    found = boxes.unsqueeze(0).op("NonMaxSuppression", scores.unsqueeze(0), *limits).refined((None, 3))
    return found.take(1, 1), found.take(2, 1)


def _filled(rows: Term, count: Term) -> Term:
    """With zeros, up to `count` rows."""
    pads = rows.graph.vector(0, count - rows.size(0))
    return rows.op("Pad", pads, None, [0]).refined((count.integer(), *rows.shape[1:]))


@lowers("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    call: TfliteCall,
    boxes: Operand,
    scores: Operand,
    most: Operand,
    overlap: Operand,
    threshold: Operand,
    sigma: Operand | None = None,
) -> list[Term]:
    if sigma is not None and sigma.content("sigma").any():
        raise UnsupportedError("soft suppression is not implemented.")
    count = most.term.cast(np.int64).reshape(1)
    _, kept = _suppress(boxes.term, scores.term.unsqueeze(0), count, overlap.term, threshold.term)
    kept_scores = [] if sigma is None else [_filled(scores.term.op("Gather", kept), count)]
    return [_filled(kept.cast(np.int32), count), *kept_scores, kept.size(0).reshape().cast(np.int32)]


@lowers("TFLite_Detection_PostProcess")
def detection_postprocess(call: TfliteCall, encodings: Operand, predictions: Operand, anchors: Operand) -> list[Term]:
    """Boxes, classes and scores of the best detections, and their number."""
    options = {"use_regular_nms": 0, "detections_per_class": 100} | flexbuffer_numbers(call.operator.custom_options)
    if missing := [name for name in _REQUIRED if name not in options]:
        raise InvalidModelError(f"its options lack {', '.join(missing)}.")
    most, per_box, classes = (int(options[name]) for name in _REQUIRED[:3])
    expect(min(most, per_box, classes) >= 1, "its numbers of detections and classes must be positive.")
    graph = call.graph
    boxes = _decoded(real(encodings).term.squeeze(0), real(anchors).term, options)
    scores = real(predictions).term.squeeze(0).narrow(1, -classes)  # A background class may come first.
    overlap = graph.constant(options["nms_iou_threshold"], np.float32)
    # ONNX keeps scores above its threshold, and TFLite those that reach it.
    threshold = graph.constant(np.nextafter(np.float32(options["nms_score_threshold"]), np.float32(-np.inf)))
    if options["use_regular_nms"]:
        per_class = graph.vector(int(options["detections_per_class"]))
        labels, kept = _suppress(boxes, scores.transpose((1, 0)), per_class, overlap, threshold)
        candidates = scores.reshape(-1).op("Gather", kept * classes + labels)
        best, order = graph.ops("TopK", 2, candidates, candidates.size(0).op("Min", most))
        labels, kept, found = labels.op("Gather", order), kept.op("Gather", order), order.size(0)
    else:
        ranks = min(per_box, classes)
        _, kept = _suppress(boxes, scores.op("ReduceMax", [1]).reshape(1, -1), graph.vector(most), overlap, threshold)
        top = graph.ops("TopK", 2, scores.op("Gather", kept), [ranks])
        best, labels = (x.op("Pad", [0, 0, 0, per_box - ranks]).reshape(-1) for x in top)
        found, kept = kept.size(0), kept.unsqueeze(1).op("Expand", [1, per_box]).reshape(-1)
    columns = boxes.op("Gather", kept), labels.cast(np.float32), best
    return [*(_filled(x, graph.vector(most * per_box)).unsqueeze(0) for x in columns), found.cast(np.float32)]


def _decoded(encodings: Term, anchors: Term, options: dict[str, float]) -> Term:
    """Corners, from offsets to the anchors' centres and logarithms of size. TFLite computes them in double."""
    scales = np.array([options[f"{axis}_scale"] for axis in "yxhw"], np.float32).astype(np.float64)
    offsets, anchors = encodings.narrow(1, 0, 4).cast(np.float64) / scales, anchors.cast(np.float64)
    centres = (offsets.narrow(1, 0, 2) * anchors.narrow(1, 2, 4) + anchors.narrow(1, 0, 2)).cast(np.float32)
    halves = (offsets.narrow(1, 2, 4).op("Exp") * 0.5 * anchors.narrow(1, 2, 4)).cast(np.float32)
    return centres.graph.concat([centres - halves, centres + halves], 1)
