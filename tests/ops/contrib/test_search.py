"""GreedySearch, Sampling, BeamSearch and WhisperBeamSearch, on tiny models."""

import numpy as np
import pytest

import refrt
from refrt.errors import InvalidModelError
from refrt.model.write import to_proto
from refrt.session.loading import load_model
from tests.ops.contrib.language_models import (
    EOS,
    FRAMES,
    PAD,
    VOCABULARY,
    WIDTH,
    encoder_and_decoder,
    gpt,
    search_model,
)
from tests.ops.contrib.peer import floats
from tests.ops.tensors import assert_close, refused
from tests.support import run_onnxruntime

PROMPTS = np.array([[PAD, PAD, 7, 2], [3, 9, 9, 12], [PAD, 14, 1, 8]])
TEXT = {"input_ids": PROMPTS, "max_length": 12}
BEAMS = {"num_beams": 3, "num_return_sequences": 2}
TOKENS = np.arange(VOCABULARY)
RULES = {
    "none": ({}, {}),
    "min_length": ({"min_length": 9}, {}),
    "repetition": ({"repetition_penalty": 1.7}, {}),
    "ngrams": ({}, {"no_repeat_ngram_size": 2}),
    "vocab_mask": ({"vocab_mask": TOKENS % 3 > 0}, {}),
    "prefix_mask": ({"prefix_vocab_mask": np.arange(3)[:, None] == TOKENS % 3}, {}),
    "attention_mask": ({"attention_mask": np.array([[0, 0, 1, 1], [1, 0, 1, 1], [0, 1, 0, 1]])}, {}),
}
BEAM_RULES = RULES | {
    "long": ({"length_penalty": 2.0}, {}),
    "short": ({"length_penalty": 0.3}, {}),
    "early": ({}, {"early_stopping": 1}),
    "one beam": ({"num_beams": 1, "num_return_sequences": 1}, {}),
}
TIMESTAMPS = {
    "translate_token_id": 7,
    "transcribe_token_id": 8,
    "start_of_lm_token_id": 9,
    "no_timestamps_token_id": 10,
    "beginning_timestamp_token_id": 11,
}


def ours(name, feeds, outputs=1, providers=("reference",), **attributes):
    model, arrays = search_model(name, feeds, outputs, **attributes)
    return list(refrt.load(model, providers=providers).run(arrays).values())


def theirs(name, feeds, outputs=1, **attributes):
    """onnxruntime's beam searches insist on two inputs that their schemas call optional."""
    pytest.importorskip("onnxruntime")
    if name.endswith("BeamSearch"):
        feeds = {"min_length": 0, "length_penalty": 1.0} | feeds
    return run_onnxruntime(*search_model(name, feeds, outputs, **attributes))


def agree_on_tokens(name, feeds, **attributes):
    """Once every sequence has ended, onnxruntime leaves the rest of its output unwritten."""
    (actual,), (expected,) = ours(name, feeds, **attributes), theirs(name, feeds, **attributes)
    written = np.flatnonzero((actual != PAD).any(0))[-1] + 2
    np.testing.assert_array_equal(actual[:, :written], expected[:, :written], strict=True)
    assert actual.shape == expected.shape


def agree_on_beams(name, feeds, **attributes):
    """onnxruntime runs each entry alone: in a batch, it ends an entry's search by its neighbour's scores."""
    sequences, scores, steps = ours(name, feeds, 3, **attributes)
    for b in range(len(sequences)):
        alone = {key: x[b : b + 1] if np.ndim(x) > 1 else x for key, x in feeds.items()}
        expected = theirs(name, alone, 3, **attributes)
        np.testing.assert_array_equal(sequences[b : b + 1], expected[0], strict=True)
        assert_close(scores[b : b + 1], expected[1], 1e-4)
        own_steps = ours(name, alone, 3, **attributes)[2]
        ran = own_steps.any((1, 2, 3))
        assert own_steps.shape == expected[2].shape
        assert_close(steps[ran, b], expected[2][ran, 0], 1e-4)
    return sequences


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", ["GreedySearch", "Sampling"])
def test_one_sequence_for_each_prompt(name, rule):
    feeds, attributes = RULES[rule]
    attributes = attributes | ({"top_p": 0.9} if name == "Sampling" else {})
    agree_on_tokens(name, TEXT | feeds, decoder=gpt(), **attributes)


@pytest.mark.parametrize("seed", [1, 2**31 - 1, 12345])
@pytest.mark.parametrize(
    "attributes",
    [
        {"top_p": 1.0, "temperature": 3.0},
        {"top_p": 0.1, "min_tokens_to_keep": 4, "temperature": 2.0},
        {"top_p": 0.7, "custom": 1, "min_tokens_to_keep": 9},
        {"top_p": 0.5, "filter_value": 1.0},
    ],
    ids=str,
)
def test_a_seed_draws_onnxruntimes_text(seed, attributes):
    agree_on_tokens("Sampling", TEXT | {"seed": seed}, decoder=gpt(), **attributes)


def test_a_presence_penalty_lowers_the_tokens_of_its_mask():
    """onnxruntime's CPU kernel takes all the penalties from the first token of the first row."""
    present = np.arange(3)[:, None] == TOKENS % 3
    feeds, attributes = TEXT | {"max_length": 5}, {"decoder": gpt(), "top_p": 1.0, "presence_penalty": 2.0}
    plain, lowered = (ours("Sampling", feeds | extra, 2, **attributes)[1] for extra in ({}, {"presence_mask": present}))
    assert_close(plain - lowered, 2.0 * present)


@pytest.mark.parametrize("rule", BEAM_RULES)
@pytest.mark.parametrize("kind", ["gpt", "t5", "t5 with a plain encoder"])
def test_beam_search(kind, rule):
    feeds, attributes = BEAM_RULES[rule]
    graphs = {"decoder": gpt()} if kind == "gpt" else encoder_and_decoder(kind)
    agree_on_beams("BeamSearch", TEXT | BEAMS | feeds, **graphs, **attributes)


def test_the_cases_hold_sequences_that_end_and_ones_that_do_not():
    last = ours("BeamSearch", TEXT | BEAMS | {"length_penalty": 0.3}, decoder=gpt())[0][..., -1]
    assert PAD in last and last.any()


def test_a_first_decoder_a_padded_vocabulary_and_the_default_providers():
    graphs = {"decoder": gpt(), "init_decoder": gpt()}
    expected = agree_on_beams("BeamSearch", TEXT | BEAMS, **graphs)
    np.testing.assert_array_equal(ours("BeamSearch", TEXT | BEAMS, providers=None, **graphs)[0], expected)
    (cut,) = ours("GreedySearch", TEXT, vocab_size=9, **graphs)
    np.testing.assert_array_equal(cut, ours("GreedySearch", TEXT | {"vocab_mask": TOKENS < 9}, **graphs)[0])


@pytest.mark.parametrize(
    "feeds",
    [{}, {"decoder_input_ids": [[6, 8], [6, 7]]}, {"temperature": 0.5}, {"logits_processor": 1}, {"min_length": 8}],
    ids=str,
)
def test_whisper(feeds):
    feeds = {"input_ids": floats(2, WIDTH, FRAMES), "max_length": 12, **BEAMS, **feeds}
    agree_on_beams("WhisperBeamSearch", feeds, **encoder_and_decoder("whisper"), **TIMESTAMPS)


def test_whisper_in_the_general_search():
    agree_on_beams(
        "BeamSearch", TEXT | BEAMS | {"input_ids": floats(2, WIDTH, FRAMES)}, **encoder_and_decoder("whisper")
    )


def test_what_whisper_has_only_on_a_gpu_in_onnxruntime():
    feeds = {"input_ids": floats(2, WIDTH, FRAMES), "max_length": 6, "min_length": 6, **BEAMS}
    attributes = encoder_and_decoder("whisper", alignments=True) | {
        "decoder_output_cross_qk": 1,
        "no_speech_token_id": 3,
    }
    sequences, _, steps, looks, silence = ours("WhisperBeamSearch", feeds, 5, **attributes)
    assert_close(silence, np.exp(steps[0, :, 0, 3]))
    assert looks.shape == (2, 2, 2, 4, FRAMES)
    # One beam that is forced along a hypothesis looks where that hypothesis did.
    forced = {"extra_decoding_ids": sequences[:, 1, 1:], "cross_qk_layer_head": [[0, 1]], **BEAM_RULES["one beam"][0]}
    again, _, _, own_looks = ours("WhisperBeamSearch", feeds | forced, 4, **attributes)
    np.testing.assert_array_equal(again, sequences[:, 1:])
    assert_close(own_looks, looks[:, 1:, 1:])


@pytest.mark.parametrize(
    ("name", "plain", "buffered"),
    [
        ("GreedySearch", {"decoder": gpt()}, {"decoder": gpt(1)}),
        ("BeamSearch", {"decoder": gpt()}, {"init_decoder": gpt(3), "decoder": gpt(3, "DecoderMaskedSelfAttention")}),
        ("BeamSearch", encoder_and_decoder("t5"), encoder_and_decoder("t5", buffers=3)),
        ("BeamSearch", encoder_and_decoder("t5"), encoder_and_decoder("t5 with a plain encoder", buffers=3)),
    ],
    ids=["gpt", "gpt with beams", "t5", "plain t5"],
)
def test_caches_of_a_fixed_size_change_nothing(name, plain, buffered):
    feeds, outputs = (TEXT | BEAMS, 2) if name == "BeamSearch" else (TEXT, 1)
    for actual, expected in zip(*(ours(name, feeds, outputs, **graphs) for graphs in (buffered, plain)), strict=True):
        assert_close(actual, expected)


def test_a_greedy_search_with_an_encoder_is_a_search_with_one_beam():
    feeds, graphs = TEXT | {"min_length": 12}, encoder_and_decoder("t5")
    (expected,) = theirs("BeamSearch", feeds | BEAM_RULES["one beam"][0], **graphs)
    np.testing.assert_array_equal(ours("GreedySearch", feeds, **graphs)[0], expected[:, 0])


def test_padding_follows_the_end_of_every_sequence():
    (y,) = ours("GreedySearch", TEXT | {"vocab_mask": TOKENS == EOS}, decoder=gpt(), pad_token_id=4)
    assert (y[:, 4:] == 4).all()


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"max_length": 4}, "leaves no room after 4 tokens"),
        ({"num_return_sequences": 4}, "from 1 to num_beams"),
        ({"repetition_penalty": 0.0}, "must be positive"),
        ({"vocab_mask": [1, 1]}, "vocab_mask must have shape"),
        ({"attention_mask": [[1]]}, "attention_mask must have shape"),
        ({"input_ids": PROMPTS[0]}, "input_ids must have shape"),
        ({"decoder_input_ids": PROMPTS}, "takes no decoder_input_ids"),
    ],
)
def test_wrong_inputs_are_named(feeds, message):
    with refused(message):
        ours("BeamSearch", TEXT | BEAMS | feeds, decoder=gpt())


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({}, '"decoder" is missing'),
        ({"decoder": gpt(), "model_type": 1}, 'needs the attribute "encoder"'),
        ({"decoder": gpt(2)}, "must take tokens, positions"),
        (encoder_and_decoder("t5") | {"encoder": gpt(), "decoder": gpt()}, "four caches"),
    ],
)
def test_wrong_subgraphs_are_named(attributes, message):
    with refused(message, InvalidModelError):
        ours("GreedySearch", TEXT, **attributes)


def test_a_search_that_is_written_again_keeps_the_names_that_it_goes_by():
    feeds = TEXT | BEAMS | {"min_length": 0, "length_penalty": 1.0, "input_ids": PROMPTS[:1]}
    model, arrays = search_model("BeamSearch", feeds, **encoder_and_decoder("t5"))
    written = to_proto(load_model(model, None).source.build())
    pytest.importorskip("onnxruntime")
    np.testing.assert_array_equal(run_onnxruntime(written, arrays), run_onnxruntime(model, arrays))
