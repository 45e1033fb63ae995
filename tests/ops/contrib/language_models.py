"""Tiny language models with the subgraphs that onnxruntime's searches ask for, and the searches around them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.ops.contrib.peer import DOMAIN

VOCABULARY, WIDTH, FRAMES = 16, 8, 3
PAD, EOS, START = 0, 5, 6
INPUTS = {
    "GreedySearch": "input_ids max_length min_length repetition_penalty vocab_mask prefix_vocab_mask attention_mask",
    "BeamSearch": """input_ids max_length min_length num_beams num_return_sequences length_penalty repetition_penalty
        vocab_mask prefix_vocab_mask attention_mask decoder_input_ids logits_processor""",
}
INPUTS["Sampling"] = INPUTS["GreedySearch"] + " presence_mask seed"
INPUTS["WhisperBeamSearch"] = INPUTS["BeamSearch"] + " cross_qk_layer_head extra_decoding_ids temperature"

_SHAPES = {
    **dict.fromkeys(["words", "sources"], (VOCABULARY, WIDTH)),
    **dict.fromkeys(["to_key", "to_value"], (WIDTH, WIDTH)),
    "places": (32, WIDTH),
    "qkv": (WIDTH, 3 * WIDTH),
    "qkv_bias": (3 * WIDTH,),
    "head": (WIDTH, VOCABULARY),
}
_rng = np.random.default_rng(7)
_WEIGHTS = {name: (0.6 * _rng.normal(size=shape)).astype(np.float32) for name, shape in _SHAPES.items()}
_LOGITS = f"float[B, S, {VOCABULARY}] logits"
_BUFFERS = ("int32[1] past_sequence_length", "int32[1] beam_width", "int32[N, K, M] cache_indirection")


def _graph(inputs, outputs, body):
    graph = onnx.parser.parse_graph(f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}")
    read = {name for node in graph.node for name in node.input}
    graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in _WEIGHTS.items() if name in read)
    return graph


def gpt(buffers=0, operator="Attention"):
    """`buffers` counts the inputs that come with a cache of fixed size."""
    options = "unidirectional = 1, " * (operator == "Attention") + f"past_present_share_buffer = {int(buffers > 0)}"
    last = (
        ["", *(text.split()[-1] for text in _BUFFERS[: 1 if operator == "Attention" else buffers])] if buffers else []
    )
    inputs = ["int32[B, S] input_ids", "int32[B, S] position_ids", "int32[B, T] attention_mask"]
    return _graph(
        [*inputs, "float[2, B, 2, P, 4] past_0", *_BUFFERS[:buffers]],
        [_LOGITS, "float[2, B, 2, T, 4] present_0"],
        f"""w = Gather(words, input_ids)  p = Gather(places, position_ids)  x = Add(w, p)
        a, present_0 = com.microsoft.{operator} <num_heads = 2, {options}> (
            {", ".join(["x, qkv, qkv_bias, attention_mask, past_0", *last])})
        h = Add(a, x)  logits = MatMul(h, head)""",
    )


def _caches(stage, kind):
    return [f"float[B, 2, {stage}_{kind}, 4] {stage}_{part}_{kind}_0" for part in ("key", "value")]


def _decoding(tokens, cross, mask, own):
    return f"""x = Gather(words, {tokens})
        a, present_key_self_0, present_value_self_0 = com.microsoft.MultiHeadAttention <num_heads = 2,
            unidirectional = 1> (x, x, x{own})
        h = Add(a, x)
        c, k, v, qk = com.microsoft.MultiHeadAttention <num_heads = 2> (
            h, {cross}_key_cross_0, {cross}_value_cross_0{mask})
        o = Add(c, h)  logits = MatMul(o, head)"""


def encoder_and_decoder(kind, alignments=False, buffers=0):
    """`kind` is "whisper", "t5", or "t5 with a plain encoder", which does not begin to decode."""
    if kind == "whisper":
        sources, states = [f"float[B, {WIDTH}, {FRAMES}] encoder_input_ids"], "Transpose <perm = [0, 2, 1]> ("
    else:
        sources, states = ["int32[B, E] encoder_input_ids", "int32[B, E] encoder_attention_mask"], "Gather(sources, "
    mask = "" if kind == "whisper" else ", , encoder_attention_mask"
    encoding = f"encoder_hidden_states = {states}encoder_input_ids)  shape = Constant <value_ints = [0, 0, 2, 4]> ()"
    for part in "key", "value":
        encoding += f"""  {part} = MatMul(encoder_hidden_states, to_{part})  {part}_heads = Reshape({part}, shape)
            present_{part}_cross_0 = Transpose <perm = [0, 2, 1, 3]> ({part}_heads)"""
    if kind == "t5 with a plain encoder":
        encoder = _graph(sources, _caches("present", "cross"), encoding)
    else:
        encoder = _graph(
            [*sources, "int32[B, S] decoder_input_ids"],
            [
                _LOGITS,
                f"float[B, E, {WIDTH}] encoder_hidden_states",
                *_caches("present", "self"),
                *_caches("present", "cross"),
            ],
            f"{encoding}\n{_decoding('decoder_input_ids', 'present', mask, '')}",
        )
    own = ", , , , past_key_self_0, past_value_self_0" + ", past_sequence_length, cache_indirection" * bool(buffers)
    decoder = _graph(
        [
            "int32[B, 1] input_ids",
            *sources[1:],
            *_caches("past", "self"),
            *_caches("past", "cross"),
            *_BUFFERS[:buffers],
        ],
        [_LOGITS, *_caches("present", "self"), *[f"float[B, 2, 1, {FRAMES}] qk"] * alignments],
        _decoding("input_ids", "past", mask, own),
    )
    for node in (*encoder.node, *decoder.node):
        if "qk" in node.output and not alignments:
            del node.output[1:]
    return {
        "encoder": encoder,
        "decoder": decoder,
        "model_type": 1 + (kind == "whisper"),
        "decoder_start_token_id": START,
    }


def search_model(name, feeds, outputs=1, **attributes):
    """A model of one search, and its feeds as arrays. Python's numbers become lists of one."""
    arrays = {key: np.atleast_1d(value) for key, value in feeds.items()}
    arrays = {key: x.astype(np.float32 if x.dtype.kind == "f" else np.int32) for key, x in arrays.items()}
    inputs, results = [key if key in feeds else "" for key in INPUTS[name].split()], [f"y{i}" for i in range(outputs)]
    node = helper.make_node(
        name, inputs, results, domain=DOMAIN, **{"eos_token_id": EOS, "pad_token_id": PAD} | attributes
    )
    graph = helper.make_graph(
        [node],
        name,
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for k, x in arrays.items()
        ],
        [
            helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT if i else onnx.TensorProto.INT32, None)
            for i, y in enumerate(results)
        ],
    )
    imports = [helper.make_opsetid("", 17), helper.make_opsetid(DOMAIN, 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), arrays
