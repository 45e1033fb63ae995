"""The models that the benchmark times, each with its feeds. `folder` holds those of export_models.py."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import models
import numpy as np

from refrt._feeds import generate_feeds, interface
from refrt._samples import digits


class Workload(NamedTuple):
    name: str
    path: Path
    feeds: dict[str, np.ndarray]


def small() -> Workload:
    return Workload("The bundled digit reader", digits.MODEL, generate_feeds(digits.MODEL))


def resnet50(folder: Path) -> Workload:
    return Workload("ResNet-50, 224x224", folder / "resnet50.onnx", models.resnet50_feeds())


def minilm() -> Workload:
    return Workload("MiniLM-L6, 128 tokens", models.minilm(), models.minilm_feeds())


def networks(folder: Path) -> Iterator[Workload]:
    mobilenet, whisper, decoder = (folder / f"{name}.onnx" for name in ("mobilenetv2", "whisper_encoder", "distilgpt2"))
    yield resnet50(folder)
    yield Workload("MobileNetV2, 224x224", mobilenet, generate_feeds(mobilenet))
    yield minilm()
    yield Workload("MiniLM-L6 quantized, 128 tokens", models.minilm_quantized(), models.minilm_feeds())
    yield Workload("whisper-tiny encoder, 30 s", whisper, generate_feeds(whisper))
    yield Workload("distilgpt2, one step, 64 cached", decoder, decode_feeds(decoder, [64])[0])


def deployed(folder: Path) -> Iterator[Workload]:
    yield Workload("LightGBM, 300 trees of 63 leaves, one row", models.lightgbm(), models.lightgbm_feeds(1))
    yield Workload("LightGBM, 10,000 rows", models.lightgbm(), models.lightgbm_feeds(10_000))
    yield Workload("SmolLM2-135M int4, prompt of 256", models.smollm2_int4(), models.smollm2_feeds(256))
    yield Workload("SmolLM2-135M int4, one step, 256 cached", models.smollm2_int4(), models.smollm2_feeds(1, 256))
    yield Workload("MiniLM-L6 int4, 128 tokens", models.minilm_int4(), models.minilm_feeds())
    yield Workload("ResNet-50 QDQ int8", models.resnet50_qdq(folder), models.resnet50_feeds())
    yield Workload("ResNet-50 float16", models.resnet50_float16(folder), models.resnet50_feeds())
    yield Workload("piper voice, 40 phonemes", models.piper(), models.piper_feeds())


def decode_feeds(path, cached_lengths):
    """One step of distilgpt2 for each length of its cache."""
    inputs, _ = interface(path)
    caches = [meta.name for meta in inputs if len(meta.shape) == 4]
    content = np.random.default_rng(0).standard_normal((1, 12, max(cached_lengths), 64), np.float32)
    return [
        {
            "input_ids": np.array([[464]]),
            "attention_mask": np.ones((1, length + 1), np.int64),
            "position_ids": np.array([[length]]),
            **dict.fromkeys(caches, content[:, :, :length].copy()),
        }
        for length in cached_lengths
    ]
