"""Tokenizer."""

import pytest

from refrt.errors import InvalidModelError
from tests.ops.contrib.peer import agree, ours
from tests.ops.tensors import refused, strings


@pytest.mark.parametrize(
    "rule",
    [
        {"tokenexp": "."},
        {"tokenexp": "a|ab"},
        {"tokenexp": "[a-zé0-9]+", "mincharnum": 2},
        {"separators": [""]},
        {"separators": [" ", ";", "-+"]},
        {"separators": [" "], "mincharnum": 20},
    ],
    ids=str,
)
@pytest.mark.parametrize("mark", [0, 1])
def test_tokens(rule, mark):
    x = strings([["ab é--café;1 a"], [""], [" b  "]])
    agree("Tokenizer", x, **{"mincharnum": 1, "pad_value": "#", "mark": mark} | rule)


def test_it_needs_one_rule():
    with refused("exactly one of", InvalidModelError):
        ours("Tokenizer", strings(["a"]), mark=0, mincharnum=1, pad_value="")
