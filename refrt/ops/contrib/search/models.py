"""The subgraphs of a search, as a model that gives the logits of each row's next token.

A row is one sequence in the making. The rows of a batch entry, one for each beam, lie next to each other.
"""

import abc
from collections.abc import Sequence

import numpy as np

from refrt.errors import InvalidModelError, quoted
from refrt.ops.checks import require
from refrt.ops.operands import require_shape
from refrt.ops.shape import checked_shape
from refrt.ops.subgraphs import DeclaredInput, Subgraph
from refrt.values import dtypes
from refrt.values.arrays import Array, Value

_BUFFER_INPUTS = ("past_sequence_length", "beam_width", "cache_indirection")
"""What a decoder takes last if its caches have a fixed size. It has the first of these, all three, or none."""


class LanguageModel(abc.ABC):
    prompts: Array
    """[batch, length]: the tokens with which the generated sequences begin."""

    def __init__(self, beams: int, max_length: int, vocabulary: int) -> None:
        self.beams, self.max_length, self._vocabulary = beams, max_length, vocabulary
        self.extra_outputs: list[Sequence[Array]] = []
        """For each step after the first, what the decoder gave beside its logits and caches."""

    def first_logits(self) -> Array:
        """[batch, vocabulary]. The beams of an entry are alike so far, so the prompt runs once for all."""
        length = self.prompts.shape[1]
        require(self.prompts.size, "the prompts must not be empty.")
        require(
            length < self.max_length, f"max_length is {self.max_length}, which leaves no room after {length} tokens."
        )
        return self._last(self._start(), len(self.prompts))

    def next_logits(self, sequences: Array, parents: Array) -> Array:
        """[rows, vocabulary]. Each of the `sequences` extends the row of the last step that `parents` names."""
        return self._last(self._step(sequences, parents), len(sequences))

    @abc.abstractmethod
    def _start(self) -> Array: ...

    @abc.abstractmethod
    def _step(self, sequences: Array, parents: Array) -> Array: ...

    def _last(self, logits: Array, rows: int) -> Array:
        """A model may pad its vocabulary to a round size. The attribute `vocab_size` then gives the real one."""
        require_shape("the subgraph's logits", logits, rows, "sequence", "vocabulary")
        require(logits.size and logits.shape[2] >= self._vocabulary, "the logits do not cover the vocabulary.")
        last = logits[:, -1, : self._vocabulary if self._vocabulary > 0 else None]
        return last if last.dtype == dtypes.FLOAT64 else last.astype(np.float32)

    def _buffer_feeds(self, count: int, past: int, rows: int) -> list[Array]:
        """The caches move with their beams here, so each beam finds its whole past in its own row."""
        if not count:
            return []
        batch = len(self.prompts)
        shape = checked_shape((batch, rows // batch, self.max_length), dtypes.INT32)
        own_rows = np.broadcast_to(np.arange(shape[1], dtype=np.int32)[:, None], shape)
        return [np.array([past], np.int32), np.array([shape[1]], np.int32), own_rows.copy()][:count]


class DecoderOnly(LanguageModel):
    """As GPT-2: (tokens, positions, mask, a cache for each layer) -> (logits, the caches)."""

    def __init__(
        self,
        input_ids: Array,
        mask: Array | None,
        decoder: Subgraph,
        init_decoder: Subgraph | None,
        pad: int,
        *sizes: int,
    ) -> None:
        super().__init__(*sizes)
        self.prompts, self._decoder, self._first = input_ids, decoder, init_decoder or decoder
        self._is_token = input_ids != pad
        self._mask = self._is_token.astype(np.int32) if mask is None else mask
        self._positions = self._is_token.sum(1, keepdims=True, dtype=np.int32)
        self._caches: Sequence[Array] = ()

    def _start(self) -> Array:
        batch, layers = len(self.prompts), len(self._first.declared_outputs) - 1
        length = self.max_length if self._buffer_count(self._first) else 0
        caches = [_blank_cache(past, (2, batch), length) for past in self._first.declared_inputs[3 : 3 + layers]]
        positions = (self._is_token.cumsum(1, dtype=np.int32) - 1) * self._is_token
        return self._run(self._first, self.prompts, positions, caches, 0)

    def _step(self, sequences: Array, parents: Array) -> Array:
        self._mask = np.pad(self._mask[parents], [(0, 0), (0, 1)], constant_values=1)
        positions = self._positions[parents]
        self._positions = positions + 1
        caches = [_followed(cache, parents, 1) for cache in self._caches]
        return self._run(self._decoder, sequences[:, -1:].copy(), positions, caches, sequences.shape[1] - 1)

    def _run(self, graph: Subgraph, tokens: Array, positions: Array, caches: list[Array], past: int) -> Array:
        last = self._buffer_feeds(self._buffer_count(graph), past, len(tokens))
        logits, *self._caches = graph(tokens, positions, self._mask, *caches, *last)
        return logits

    @staticmethod
    def _buffer_count(graph: Subgraph) -> int:
        count = len(graph.declared_inputs) - len(graph.declared_outputs) - 2
        if count not in (0, 1, len(_BUFFER_INPUTS)) or not graph.declared_outputs:
            raise InvalidModelError(
                "its decoder must take tokens, positions, a mask and a cache for each layer, and give logits and the "
                "caches."
            )
        return count


class EncoderDecoder(LanguageModel):
    """As T5 and Whisper. Each layer has two caches for its own tokens, and two for the encoder's states.

    The encoder gives only the latter. Or it also runs the decoder on the prompts, and gives the logits, its states and
    all the caches.
    """

    def __init__(
        self, source: Array, mask: Array | None, prompts: Array, encoder: Subgraph, decoder: Subgraph, *sizes: int
    ) -> None:
        super().__init__(*sizes)
        self.prompts, self._encoder, self._decoder = prompts, encoder, decoder
        self._sources = [source] if mask is None else [source, mask]
        self._context = dict(zip(("encoder_input_ids", "encoder_attention_mask"), self._sources, strict=False))
        names = [declared.name for declared in decoder.declared_inputs]
        self._context_names = [name for name in names[1:4] if name in (*self._context, "encoder_hidden_states")]
        self._first_cache = 1 + len(self._context_names)
        layers, self._buffer_count = divmod(len(names) - self._first_cache, 4)
        self._own_count = 2 * layers
        if layers < 1 or self._buffer_count == 2 or len(decoder.declared_outputs) <= self._own_count:
            raise InvalidModelError(
                "its decoder must take four caches for each layer, and give logits and two of them."
            )
        self._own: Sequence[Array] = ()
        self._cross: Sequence[Array] = ()

    def _start(self) -> Array:
        decodes = len(self._encoder.declared_inputs) > len(self._sources)
        count = len(self._encoder.declared_outputs)
        if count == 2 + 2 * self._own_count:
            logits, self._context["encoder_hidden_states"], *caches = self._encoder(
                *self._sources, *[self.prompts] * decodes
            )
            self._own, self._cross = caches[: self._own_count], caches[self._own_count :]
            if self._buffer_count:
                self._own = [_lengthened(cache, self.max_length) for cache in self._own]
            return logits
        if count != self._own_count or "encoder_hidden_states" in self._context_names:
            raise InvalidModelError(f"its encoder has {count} outputs, which do not fit the inputs of its decoder.")
        self._cross, length = self._encoder(*self._sources), self.max_length if self._buffer_count else 0
        declared = self._decoder.declared_inputs[self._first_cache :][: self._own_count]
        self._own = [_blank_cache(past, (len(self.prompts),), length) for past in declared]
        return self._run(self.prompts, 0)

    def _step(self, sequences: Array, parents: Array) -> Array:
        if len(self._cross[0]) != len(parents):  # The beams of an entry share these, so they are spread only once.
            self._cross = [cache[parents] for cache in self._cross]
            self._context = {name: self._context[name][parents] for name in self._context_names}
        self._own = [_followed(cache, parents, 0) for cache in self._own]
        takes_one = (self._decoder.declared_inputs[0].shape or ())[1:] == (1,)
        return self._run(sequences[:, -1:].copy() if takes_one else sequences, sequences.shape[1] - 1)

    def _run(self, tokens: Array, past: int) -> Array:
        context = [self._context[name] for name in self._context_names]
        last = self._buffer_feeds(self._buffer_count, past, len(tokens))
        logits, *results = self._decoder(tokens, *context, *self._own, *self._cross, *last)
        self._own = results[: self._own_count]
        if past:
            self.extra_outputs.append(results[self._own_count :])
        return logits


def _blank_cache(declared: DeclaredInput, leading: tuple[int, ...], length: int) -> Array:
    """[*leading, heads, length, head size]"""
    sizes = (declared.shape or ())[len(leading) :]
    if declared.dtype is None or len(sizes) != 3 or not sizes[0] or not sizes[2]:
        raise InvalidModelError(
            f"its decoder's cache {quoted(declared.name)} must declare its type, its number of heads and their size."
        )
    return np.zeros(checked_shape((*leading, sizes[0], length, sizes[2]), declared.dtype), declared.dtype)


def _lengthened(cache: Value, length: int) -> Array:
    require_shape("a cache", cache, "batch", "heads", "sequence", "head size")
    checked_shape((*cache.shape[:2], length, cache.shape[3]), cache.dtype)
    return np.pad(cache, [(0, 0), (0, 0), (0, max(length - cache.shape[2], 0)), (0, 0)])


def _followed(cache: Array, parents: Array, axis: int) -> Array:
    """Without beams no row ever moves, and nothing is copied."""
    return cache if np.array_equal(parents, np.arange(cache.shape[axis])) else cache.take(parents, axis)
