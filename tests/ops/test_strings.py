"""Text, n-gram and image operators."""

import io

import numpy as np
import pytest
from PIL import Image

from refrt.errors import InvalidInputError, InvalidModelError
from tests.ops.tensors import strings
from tests.support import node_model, run_onnxruntime, run_op


def test_concat_of_scalars_keeps_nul_characters():
    joined = run_op("StringConcat", strings("a"), strings("b\0"))
    assert (joined.shape, joined.item()) == ((), "ab\0")


def test_split_on_white_space_trims_the_rest():
    parts, counts = run_op("StringSplit", strings([" a\t b  c ", "", "d"]), maxsplit=1, outputs=2)
    assert (parts.tolist(), counts.tolist()) == ([["a", "b  c"], ["", ""], ["d", ""]], [2, 0, 1])


@pytest.mark.parametrize(
    ("words", "attributes", "expected"),
    [
        ([["The", "Straße"]], {"case_change_action": "UPPER", "stopwords": ["THE"]}, [["STRAßE"]]),
        (["The", "the"], {"stopwords": ["the"], "is_case_sensitive": 1}, ["The"]),
        ([["a"]], {"stopwords": ["A"]}, [[""]]),
        (["Iİ"], {"case_change_action": "LOWER", "locale": "tr_TR.UTF-8"}, ["ıi"]),
        (["Iİ"], {"case_change_action": "LOWER"}, ["ii"]),
    ],
)
def test_normalizer(words, attributes, expected):
    assert run_op("StringNormalizer", strings(words), **attributes).tolist() == expected


@pytest.mark.parametrize(
    ("pattern", "yes", "no"),
    [(r"\d+", "12", "١٢"), (r"\p{Greek}+", "αβ", "ab"), ("[[:alpha:]]$", "a", "a\n"), ("(a+)+b", "ab", "a" * 5000)],
    ids=["ascii digits", "scripts", "classes", "no backtracking"],
)
def test_regex_means_what_re2_means(pattern, yes, no):
    assert run_op("RegexFullMatch", strings([[yes, no]]), pattern=pattern).tolist() == [[True, False]]


def test_regex_refuses_what_re2_refuses():
    with pytest.raises(InvalidModelError, match="not valid RE2"):
        run_op("RegexFullMatch", strings(["aa"]), pattern=r"(a)\1")


GRAMS = {"ngram_counts": [0, 2, 6], "pool_int64s": [0, 1, 0, 1, 2, 2, 1, 0, 2], "min_gram_length": 1}


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("longest", "skip"), [(1, 2), (2, 0), (3, 2)])
def test_tfidf_agrees_with_onnxruntime(mode, longest, skip):
    pytest.importorskip("onnxruntime")
    x = np.random.default_rng(0).integers(0, 3, (3, 20))
    options = {"mode": mode, "max_gram_length": longest, "max_skip_count": skip, **GRAMS}
    options |= {"ngram_indexes": [0, 1, 2, 3, 4], "weights": [0.5, 2.0, 3.0, 4.0, 5.0]}
    (expected,) = run_onnxruntime(*node_model("TfIdfVectorizer", [x], **options))
    np.testing.assert_array_equal(run_op("TfIdfVectorizer", x, **options), expected, strict=True)


def test_tfidf_weights_go_by_position_in_the_pool():
    options = {"mode": "TFIDF", "min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "ngram_counts": [0]}
    options |= {"pool_strings": ["a", "b"], "ngram_indexes": [2, 0], "weights": [10.0, 100.0]}
    assert run_op("TfIdfVectorizer", strings(["a", "b", "a", "c"]), **options).tolist() == [100, 0, 20]
    with pytest.raises(InvalidInputError, match="the pool holds strings"):
        run_op("TfIdfVectorizer", np.array([1]), **options)


def encoded(pixels, form):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, form)
    return np.frombuffer(buffer.getvalue(), np.uint8)


def test_images_of_any_depth_become_8_bit_channels():
    with_alpha = encoded(np.array([[[1, 2, 3, 4]]], np.uint8), "PNG")
    assert run_op("ImageDecoder", with_alpha, pixel_format="BGR").tolist() == [[[3, 2, 1]]]
    deep = encoded(np.array([[0x1234, 0xFFFF]], np.uint16), "PNG")
    assert run_op("ImageDecoder", deep, pixel_format="Grayscale").tolist() == [[[0x12], [0xFF]]]


def test_a_stream_that_is_damaged_or_of_another_format_gives_an_empty_image():
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8)
    for stream in (encoded(pixels, "PNG")[:100], encoded(pixels, "GIF"), np.zeros(0, np.uint8)):
        assert run_op("ImageDecoder", stream).shape == (0, 0, 3)
