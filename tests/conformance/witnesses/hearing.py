"""Puts a case of the generated suite before every witness. Each is a backend, and none calls refrt's kernels."""

import copy
import warnings
from typing import NamedTuple

import numpy as np
import onnxruntime

from refrt_conformance import randomness
from refrt_conformance.backends import open_backend
from refrt_conformance.backends.base import Settings
from refrt_conformance.cells import Evidence, Witness
from refrt_conformance.comparison import mismatch
from refrt_conformance.results import one_line, without_sources
from tests.conformance.witnesses.derivations import Derivation
from tests.conformance.witnesses.rewrites import FunctionBody, translations

PEERS = (Witness.ONNXRUNTIME, Witness.ONNX_REFERENCE)


class Answer(NamedTuple):
    agrees: bool | None
    """None if the witness has no result for the case."""
    words: str = ""
    by_distribution: bool = False


def question(backend, content):
    """A witness agrees as a backend passes: with equal types and shapes, and within the case's tolerance."""
    (data_set,) = content.data_sets
    is_random = randomness.is_random(content.model, data_set.feeds)
    if is_random:
        onnxruntime.set_seed(0)  # Else its verdict on Dropout changes from process to process.
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            outputs = backend.prepare(content.model, Settings())(copy.deepcopy(data_set.feeds))
        except Exception as error:
            return Answer(None, one_line(f"{type(error).__name__}: {without_sources(str(error))}"))
        difference = mismatch(outputs, data_set.expected, content.tolerance)
        if by_distribution := is_random and difference is not None:
            difference = randomness.mismatch(backend, content, data_set, outputs)
    return Answer(difference is None, difference or "", by_distribution)


def hear(content):
    """What each witness says. Translations are tried only where neither peer confirms the model as it stands."""
    peers = [open_backend(peer) for peer in PEERS]
    heard = {witness: question(peer, content) for witness, peer in zip(PEERS, peers, strict=True)}
    heard[Witness.FUNCTION_BODY] = _best(map(FunctionBody, peers), content)
    if not any(heard[peer].agrees for peer in PEERS):
        translated = _best(translations(content.model, peers), content)
        # Another result for another model says nothing against this one.
        heard[Witness.TRANSLATION] = translated._replace(agrees=translated.agrees or None)
    heard[Witness.DERIVATION] = question(Derivation(), content)
    return heard


def _best(backends, content):
    """The first that agrees. A peer's own fault may spoil a sound model, so one is enough."""
    best = Answer(None, "nothing to try")
    for backend in backends:
        answer = question(backend, content)
        if answer.agrees:
            return answer
        if best.agrees is None:
            best = answer
    return best


def weigh(heard):
    confirming = {Witness.DISTRIBUTION if said.by_distribution else who for who, said in heard.items() if said.agrees}
    return Evidence(
        tuple(witness for witness in Witness if witness in confirming),
        tuple(witness for witness, said in heard.items() if said.agrees is False),
    )
