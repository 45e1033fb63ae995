"""Real models and sample feeds for them, fetched or built on first use.

Hub files go to the Hugging Face cache, and the rest to REFRT_MODELS_DIR, or else ~/.cache/refrt-models.
"""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from refrt._files import write_atomically

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_SILERO_WHEEL = "silero-vad==6.3"
_CLS, _SEP = 101, 102


def _folder() -> Path:
    return Path(os.environ.get("REFRT_MODELS_DIR") or Path.home() / ".cache" / "refrt-models")


def _cached(build):
    """Turns a function that gives a model's bytes into one that gives its path, and runs it only once.

    A model that is made from an exported one is kept in the same folder, which is the function's argument.
    """

    @functools.wraps(build)
    def path(*exported: Path) -> Path:
        (folder,) = exported or [_folder()]
        file = folder / f"{build.__name__}.onnx"
        if not file.exists():
            write_atomically(file, build(*exported))
        return file

    return path


def _from_hub(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def minilm() -> Path:
    return _from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def minilm_quantized() -> Path:
    return _from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")


def _in_float16(path: Path) -> bytes:
    """The model after onnxruntime's float16 converter. Its inputs and outputs stay float32."""
    import onnx
    from onnxruntime.transformers.onnx_model import OnnxModel

    half = OnnxModel(onnx.load(path))
    half.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    half.topological_sort()
    return half.model.SerializeToString()


@_cached
def minilm_float16():
    return _in_float16(minilm())


@_cached
def minilm_optimized():
    """MiniLM after onnxruntime's transformer optimizer."""
    import onnx
    from onnxruntime.transformers.optimizer import optimize_model

    optimized = optimize_model(onnx.load(minilm()), "bert", num_heads=12, hidden_size=384, opt_level=0)
    with tempfile.TemporaryDirectory() as folder:
        optimized.save_model_to_file(file := os.path.join(folder, "model.onnx"))
        return Path(file).read_bytes()


@_cached
def minilm_int4():
    """MiniLM after onnxruntime's weight quantizer: 4 bits in blocks of 32, with `accuracy_level=4`."""
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(minilm()), block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    quantizer.model.topological_sort()
    return quantizer.model.model.SerializeToString()


def minilm_feeds(batch: int = 1, length: int = 128) -> dict[str, np.ndarray]:
    """Random words between [CLS] and [SEP], as a tokenizer gives them. All rows but the first are padded."""
    rng = np.random.default_rng(0)
    lengths = np.append(length, rng.integers(1, length + 1, batch - 1))
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    words = rng.integers(1000, 30000, (batch, length))
    words[np.arange(batch), lengths - 1], words[:, 0] = _SEP, _CLS
    return {"input_ids": words * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def resnet50_feeds(batch: int = 1, seed: int = 0) -> dict[str, np.ndarray]:
    return {"pixel_values": np.random.default_rng(seed).standard_normal((batch, 3, 224, 224), np.float32)}


@_cached
def resnet50_float16(exported: Path):
    return _in_float16(exported / "resnet50.onnx")


@_cached
def resnet50_qdq(exported: Path):
    """ResNet-50 after onnxruntime's static quantizer, with the unsigned activations on which it runs quickest."""
    from onnxruntime.quantization import QuantType, quantize_static

    images = (resnet50_feeds(seed=seed) for seed in range(1, 5))
    reader = SimpleNamespace(get_next=lambda: next(images, None))
    with tempfile.TemporaryDirectory() as folder:
        source = shutil.copy(exported / "resnet50.onnx", folder)  # The quantizer writes beside its input.
        quantize_static(source, file := Path(folder, "quantized.onnx"), reader, activation_type=QuantType.QUInt8)
        return file.read_bytes()


def smollm2_int4() -> Path:
    """SmolLM2-135M from onnxruntime-genai's builder, which needs that package, torch and transformers."""
    folder = _folder() / "smollm2-int4"
    if not (folder / "model.onnx").exists():
        source = ["-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "--extra_options", "hf_token=false"]
        with tempfile.TemporaryDirectory() as cache:
            options = ["-o", str(folder), "-c", cache, "-p", "int4", "-e", "cpu", *source]
            subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *options], check=True)
    return folder / "model.onnx"


def smollm2_feeds(length: int = 256, cached: int = 0) -> dict[str, np.ndarray]:
    """Random tokens after a random cache. One step is `smollm2_feeds(1, 256)`."""
    rng = np.random.default_rng(0)
    names = [f"past_key_values.{layer}.{part}" for layer in range(30) for part in ("key", "value")]
    return {
        "input_ids": rng.integers(100, 49152, (1, length)),
        "attention_mask": np.ones((1, cached + length), np.int64),
        **{name: rng.standard_normal((1, 3, cached, 64), np.float32) for name in names},
    }


def piper() -> Path:
    return _from_hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


def piper_feeds(length: int = 40) -> dict[str, np.ndarray]:
    """Random phonemes. Both noise scales are 0, so that the voice is repeatable."""
    phonemes = np.random.default_rng(0).integers(14, 60, (1, length))
    return {"input": phonemes, "input_lengths": np.array([length]), "scales": np.array([0, 1, 0], np.float32)}


@_cached
def silero_vad():
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "--quiet", "--no-deps", "--only-binary", ":all:", "--dest", folder, _SILERO_WHEEL]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        (wheel,) = Path(folder).glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            return archive.read("silero_vad/data/silero_vad.onnx")


def silero_vad_feeds(batch: int = 1, rate: int = 16000) -> dict[str, np.ndarray]:
    """One 36 ms frame of a noisy tone, at 8000 or 16000 samples a second. Each rate takes its own branch."""
    rng = np.random.default_rng(0)
    seconds = np.arange(rate * 36 // 1000) / rate
    audio = 0.3 * np.sin(2 * np.pi * 220 * seconds) + rng.normal(0, 0.05, (batch, len(seconds)))
    state = rng.normal(0, 0.1, (2, batch, 128))
    return {"input": audio.astype(np.float32), "state": state.astype(np.float32), "sr": np.array(rate)}


def _table(rows: int, seed: int, missing: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """Five measurements and one category a row, and one of three labels that depends on them."""
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.normal(2, 3, (rows, 5)), rng.integers(0, 4, rows)]).astype(np.float32)
    labels = np.array(["low", "middle", "high"])[np.digitize(x[:, 0] - x[:, 1] + x[:, 5], [0, 3])]
    x[:, :5][rng.random((rows, 5)) < missing] = np.nan
    return x, labels


def _exported(estimator, missing: float = 0.0) -> bytes:
    from skl2onnx import to_onnx

    x, labels = _table(500, seed=0, missing=missing)
    return to_onnx(estimator.fit(x, labels), x[:1]).SerializeToString()


@_cached
def sklearn_pipeline():
    """An imputer, a scaler and a one-hot encoder before a logistic regression."""
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    measurements = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer((measurements, [0, 1, 2, 3, 4]), (OneHotEncoder(), [5]))
    return _exported(make_pipeline(columns, LogisticRegression()), missing=0.1)


def sklearn_pipeline_feeds(rows: int = 200) -> dict[str, np.ndarray]:
    return {"X": _table(rows, seed=1, missing=0.1)[0]}


@_cached
def random_forest():
    from sklearn.ensemble import RandomForestClassifier

    return _exported(RandomForestClassifier(100, random_state=0))


def random_forest_feeds(rows: int = 200) -> dict[str, np.ndarray]:
    return {"X": _table(rows, seed=1)[0]}


@_cached
def lightgbm():
    """A regression by 300 trees of 63 leaves over 30 features. Building it needs lightgbm and onnxmltools."""
    from lightgbm import LGBMRegressor
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    rng = np.random.default_rng(0)
    x = rng.normal(size=(20000, 30)).astype(np.float32)
    y = x[:, 0] * x[:, 1] + np.sin(x[:, 2:12]).sum(1) + rng.normal(size=len(x)) * 0.3
    forest = LGBMRegressor(n_estimators=300, num_leaves=63, verbose=-1).fit(x, y)
    return convert_lightgbm(forest, initial_types=[("X", FloatTensorType([None, 30]))]).SerializeToString()


def lightgbm_feeds(rows: int = 1) -> dict[str, np.ndarray]:
    return {"X": np.random.default_rng(1).standard_normal((rows, 30), np.float32)}
