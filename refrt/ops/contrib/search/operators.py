"""GreedySearch, Sampling, BeamSearch and WhisperBeamSearch."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from refrt.errors import InvalidModelError
from refrt.ops.activations import softmax
from refrt.ops.checks import one_of, require, scalar, scalar_or
from refrt.ops.contrib.common import contrib_op, given, require_floats, require_integers
from refrt.ops.contrib.search.beams import Beams, Hypothesis, Outcome
from refrt.ops.contrib.search.choices import Nucleus, generate
from refrt.ops.contrib.search.models import DecoderOnly, EncoderDecoder, LanguageModel
from refrt.ops.contrib.search.rules import Rules, Timestamps
from refrt.ops.data_checks import require_below
from refrt.ops.operands import require_shape
from refrt.ops.shape import checked_shape
from refrt.ops.subgraphs import Subgraph
from refrt.values import dtypes
from refrt.values.arrays import Array

_DECODER_ONLY, _ENCODER_DECODER, _WHISPER = range(3)
_SCORES = ("length_penalty", ("repetition_penalty", np.float32))

search_op = functools.partial(contrib_op, widen=False, device=False)


@dataclass(kw_only=True)
class _Search:
    """The attributes that all searches share. The subgraphs come with each call."""

    eos_token_id: int
    pad_token_id: int
    decoder_start_token_id: int = -1
    model_type: int = _DECODER_ONLY
    no_repeat_ngram_size: int = 0
    vocab_size: int = -1
    output_count: int = 1

    def _model(
        self,
        graphs: tuple[Subgraph, Subgraph | None, Subgraph | None],
        input_ids: Array,
        mask: Array | None,
        max_length: Array,
        beams: int = 1,
        prompts: Array | None = None,
    ) -> LanguageModel:
        decoder, encoder, init_decoder = graphs
        require_integers(max_length=max_length, attention_mask=mask, decoder_input_ids=prompts)
        sizes = beams, scalar(max_length, "max_length"), self.vocab_size
        if one_of("model_type", self.model_type, range(3)) != _WHISPER:
            require_integers(input_ids=input_ids)
            require_shape("input_ids", input_ids, "batch", "sequence")
            require_shape("attention_mask", mask, *input_ids.shape)
        if self.model_type == _DECODER_ONLY:
            require(prompts is None, "a model without an encoder takes no decoder_input_ids.")
            return DecoderOnly(input_ids, mask, decoder, init_decoder, self.pad_token_id, *sizes)
        if encoder is None:
            raise InvalidModelError(f'its model_type {self.model_type} needs the attribute "encoder".')
        if self.model_type == _WHISPER:
            require_floats(input_features=input_ids)
            require_shape("input_features", input_ids, "batch", "features", "frames")
            mask = None  # Whisper's encoder hears every frame, and has no input for a mask.
        elif mask is None:  # Only padding on the left is hidden, since the token that ends a text may equal it.
            mask = np.logical_or.accumulate(input_ids != self.pad_token_id, axis=1).astype(np.int32)
        if prompts is None:
            require(self.decoder_start_token_id >= 0, "it needs decoder_input_ids or a decoder_start_token_id.")
            prompts = np.full((len(input_ids), 1), self.decoder_start_token_id, np.int32)
        require_shape("decoder_input_ids", prompts, len(input_ids), "sequence")
        return EncoderDecoder(input_ids, mask, prompts, encoder, decoder, *sizes)

    def _rules(
        self, min_length: Array | None, penalty: Array | None, vocab_mask: Array | None, prefix_mask: Array | None
    ) -> Rules:
        return Rules(
            repetition_penalty=scalar_or(1.0, penalty, "repetition_penalty"),
            no_repeat_ngram_size=self.no_repeat_ngram_size,
            vocab_mask=vocab_mask,
            prefix_vocab_mask=prefix_mask,
            min_length=scalar_or(0, min_length, "min_length"),
            eos=self.eos_token_id,
        )


@search_op("GreedySearch", types=[np.int32])
class GreedySearch(_Search):
    def __call__(
        self,
        input_ids: Array,
        max_length: Array,
        min_length: Array | None = None,
        repetition_penalty: Array | None = None,
        vocab_mask: Array | None = None,
        prefix_vocab_mask: Array | None = None,
        attention_mask: Array | None = None,
        *,
        decoder: Subgraph,
        encoder: Subgraph | None = None,
        init_decoder: Subgraph | None = None,
    ) -> Array:
        model = self._model((decoder, encoder, init_decoder), input_ids, attention_mask, max_length)
        rules = self._rules(min_length, repetition_penalty, vocab_mask, prefix_vocab_mask)
        return generate(model, rules, self.pad_token_id, lambda scores: scores.argmax(1))


@search_op("Sampling", types=[np.int32, np.float32])
@dataclass(kw_only=True)
class Sampling(_Search):
    custom: int = 0
    filter_value: float = -1e20
    min_tokens_to_keep: int = 0
    presence_penalty: float = 0.0
    temperature: float = 1.0
    top_p: float = 0.0

    def __call__(
        self,
        input_ids: Array,
        max_length: Array,
        min_length: Array | None = None,
        repetition_penalty: Array | None = None,
        vocab_mask: Array | None = None,
        prefix_vocab_mask: Array | None = None,
        attention_mask: Array | None = None,
        presence_mask: Array | None = None,
        seed: Array | None = None,
        *,
        decoder: Subgraph,
        encoder: Subgraph | None = None,
        init_decoder: Subgraph | None = None,
    ) -> tuple[Array, Array]:
        """The `custom` filter differs from the other only in that it has no use for `min_tokens_to_keep`."""
        require_integers(seed=seed)
        model = self._model((decoder, encoder, init_decoder), input_ids, attention_mask, max_length)
        rules = replace(
            self._rules(min_length, repetition_penalty, vocab_mask, prefix_vocab_mask),
            temperature=self.temperature,
            presence_mask=presence_mask,
            presence_penalty=self.presence_penalty,
        )
        least_kept = 1 if self.custom else self.min_tokens_to_keep
        nucleus = Nucleus(scalar_or(0, seed, "seed"), self.top_p, self.filter_value, least_kept)
        return generate(model, rules, self.pad_token_id, nucleus), nucleus.filtered


@dataclass(kw_only=True)
class _SearchWithBeams(_Search):
    early_stopping: int = 0

    def _counts(self, num_beams: Array | None, num_return_sequences: Array | None) -> tuple[int, int]:
        require_integers(num_beams=num_beams, num_return_sequences=num_return_sequences)
        beams = scalar(given("num_beams", num_beams), "num_beams")
        returned = scalar(given("num_return_sequences", num_return_sequences), "num_return_sequences")
        require(
            1 <= returned <= beams, f"num_return_sequences is {returned}, but must be from 1 to num_beams, {beams}."
        )
        return beams, returned

    def _search(
        self, model: LanguageModel, rules: Rules, length_penalty: Array | None, returned: int
    ) -> tuple[Outcome, tuple[Array, Array, Array]]:
        """The outcome, and the three outputs that come from it."""
        penalty = scalar_or(1.0, length_penalty, "length_penalty")
        shape = checked_shape((len(model.prompts), returned, max(model.max_length, 0)), dtypes.INT32)
        outcome = Beams(model, rules, self.pad_token_id, penalty, bool(self.early_stopping)).search(
            self.output_count > 2
        )
        sequences, scores = np.full(shape, self.pad_token_id, np.int32), np.empty(shape[:2])
        for b, rank in np.ndindex(scores.shape):
            hypothesis = outcome.ranked[b][rank]
            sequences[b, rank, : len(hypothesis.tokens)], scores[b, rank] = hypothesis.tokens, hypothesis.score
        return outcome, (sequences, scores, outcome.step_scores)


@search_op("BeamSearch", types=[np.int32, _SCORES, _SCORES])
class BeamSearch(_SearchWithBeams):
    def __call__(
        self,
        input_ids: Array,
        max_length: Array,
        min_length: Array | None = None,
        num_beams: Array | None = None,
        num_return_sequences: Array | None = None,
        length_penalty: Array | None = None,
        repetition_penalty: Array | None = None,
        vocab_mask: Array | None = None,
        prefix_vocab_mask: Array | None = None,
        attention_mask: Array | None = None,
        decoder_input_ids: Array | None = None,
        logits_processor: Array | None = None,
        *,
        decoder: Subgraph,
        encoder: Subgraph | None = None,
        init_decoder: Subgraph | None = None,
    ) -> tuple[Array, ...]:
        """The only `logits_processor` is that of Whisper's timestamps, and other models pass it by."""
        timed = self.model_type == _WHISPER and scalar_or(0, logits_processor, "logits_processor")
        require(not timed, "timestamps need the special tokens that only WhisperBeamSearch names.")
        beams, returned = self._counts(num_beams, num_return_sequences)
        graphs = decoder, encoder, init_decoder
        model = self._model(graphs, input_ids, attention_mask, max_length, beams, decoder_input_ids)
        rules = self._rules(min_length, repetition_penalty, vocab_mask, prefix_vocab_mask)
        return self._search(model, rules, length_penalty, returned)[1]


@search_op("WhisperBeamSearch", types=[np.int32, _SCORES, _SCORES, np.float32, _SCORES])
@dataclass(kw_only=True)
class WhisperBeamSearch(_SearchWithBeams):
    beginning_timestamp_token_id: int = -1
    decoder_output_cross_qk: int = 0
    model_type: int = _WHISPER
    no_speech_token_id: int = -1
    no_timestamps_token_id: int = -1
    start_of_lm_token_id: int = -1
    transcribe_token_id: int = -1
    translate_token_id: int = -1

    def __call__(
        self,
        input_features: Array,
        max_length: Array,
        min_length: Array | None = None,
        num_beams: Array | None = None,
        num_return_sequences: Array | None = None,
        length_penalty: Array | None = None,
        repetition_penalty: Array | None = None,
        vocab_mask: Array | None = None,
        prefix_vocab_mask: Array | None = None,
        attention_mask: Array | None = None,
        decoder_input_ids: Array | None = None,
        logits_processor: Array | None = None,
        cross_qk_layer_head: Array | None = None,
        extra_decoding_ids: Array | None = None,
        temperature: Array | None = None,
        *,
        decoder: Subgraph,
        encoder: Subgraph | None = None,
        init_decoder: Subgraph | None = None,
    ) -> tuple[Array, ...]:
        one_of("model_type", self.model_type, (_WHISPER,))
        require_integers(cross_qk_layer_head=cross_qk_layer_head, extra_decoding_ids=extra_decoding_ids)
        beams, returned = self._counts(num_beams, num_return_sequences)
        graphs = decoder, encoder, init_decoder
        model = self._model(graphs, input_features, attention_mask, max_length, beams, decoder_input_ids)
        rules = replace(
            self._rules(min_length, repetition_penalty, vocab_mask, prefix_vocab_mask),
            temperature=scalar_or(1.0, temperature, "temperature"),
            timestamps=self._timestamps() if scalar_or(0, logits_processor, "logits_processor") == 1 else None,
            forced=extra_decoding_ids,
        )
        outcome, results = self._search(model, rules, length_penalty, returned)
        alignments = np.zeros((len(input_features), returned, 0, 0, 0))
        if self.decoder_output_cross_qk and model.extra_outputs:
            chosen = [ranked[:returned] for ranked in outcome.ranked]
            alignments = _alignments(model, chosen, cross_qk_layer_head)
        if self.output_count < 5:
            return *results, alignments
        require_below("no_speech_token_id", np.array(self.no_speech_token_id), outcome.first_logits.shape[1])
        return *results, alignments, softmax(outcome.first_logits, axis=1)[:, self.no_speech_token_id]

    def _timestamps(self) -> Timestamps:
        return Timestamps(
            self.eos_token_id,
            self.beginning_timestamp_token_id,
            never=(self.no_timestamps_token_id, self.start_of_lm_token_id),
            only_before=(self.decoder_start_token_id, self.translate_token_id, self.transcribe_token_id),
        )


def _alignments(model: LanguageModel, chosen: list[list[Hypothesis]], pairs: Array | None) -> Array:
    """[batch, returned, heads, steps, frames]: where each step of a hypothesis looked, and zeros after its end."""
    require(model.extra_outputs[0], "with decoder_output_cross_qk, the decoder must give each layer's scores.")
    runs = model.extra_outputs
    require_shape("a layer's scores", runs[0][0], "rows", "heads", 1, "frames")
    layers, (_, heads, _, frames) = len(runs[0]), runs[0][0].shape
    pairs = np.array(list(np.ndindex(layers, heads))) if pairs is None else pairs
    require_shape("cross_qk_layer_head", pairs, "pairs", 2)
    require_below("the layer", pairs[:, 0], layers)
    require_below("the head", pairs[:, 1], heads)
    y = np.zeros(checked_shape((len(chosen), len(chosen[0]), len(pairs), len(runs), frames), dtypes.FLOAT64))
    for b, rank in np.ndindex(y.shape[:2]):
        for step, row in enumerate(chosen[b][rank].rows):
            y[b, rank, :, step] = [runs[step][layer][row, head, 0] for layer, head in pairs]
    return y
