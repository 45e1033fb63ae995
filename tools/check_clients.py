"""Runs real clients of onnxruntime, unmodified, once as they are and once through `refrt exec`, and compares.

    pip install --no-deps magika silero-vad piper-tts && pip install click python-dotenv pathvalidate torch
    python tools/check_clients.py [CLIENT]...

Piper's voice comes from the Hugging Face hub. silero-vad listens to what Piper says.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from refrt_conformance.distance import relative_error

ROOT = Path(__file__).resolve().parent.parent
VOICE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
TEXT = "The quick brown fox jumps over the lazy dog. Does a second runtime say it in the same way?"
TOLERANCE = 1e-3
RATE = 16000


def magika(speech):
    from magika import Magika

    files = ["README.md", "LICENSE", "Makefile", "pyproject.toml", "refrt/errors.py", "refrt/_samples/digits.onnx"]
    results = Magika().identify_paths([ROOT / file for file in [*files, "refrt/_samples/digits.npz"]])
    return {"labels": [str(result.output.label) for result in results], "scores": [result.score for result in results]}


def piper(speech):
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    repository, file = VOICE
    voice = PiperVoice.load(hf_hub_download(repository, file), hf_hub_download(repository, f"{file}.json"))
    chunks = list(voice.synthesize(TEXT, SynthesisConfig(noise_scale=0, noise_w_scale=0)))
    audio = np.concatenate([np.pad(chunk.audio_float_array, chunk.sample_rate // 2) for chunk in chunks])
    if not speech.exists():
        np.save(speech, np.interp(np.arange(0, len(audio), chunks[0].sample_rate / RATE), range(len(audio)), audio))
    return {"audio": audio}


def silero_vad(speech):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, audio = load_silero_vad(onnx=True), torch.from_numpy(np.load(speech)).float()
    spans = [(span["start"], span["end"]) for span in get_speech_timestamps(audio, model)]
    if not spans:
        raise SystemExit("silero-vad heard no speech, so there is nothing to compare.")
    return {
        "timestamps": spans,
        "probabilities": model.audio_forward(audio[None], RATE).numpy(),
        "probabilities at 8 kHz": model.audio_forward(audio[None, ::2], RATE // 2).numpy(),
    }


CLIENTS = {"magika": magika, "piper-tts": piper, "silero-vad": silero_vad}


def results_of(client, folder, launcher=()):
    file = folder / "results.npz"
    file.unlink(missing_ok=True)
    subprocess.run([*launcher, sys.executable, __file__, client, "--as-client", str(file)], check=True)
    with np.load(file) as results:
        return dict(results)


def verdict(ours, theirs):
    if ours.shape != theirs.shape:
        return False, f"shape {ours.shape}, but {theirs.shape} on onnxruntime"
    if theirs.dtype.kind != "f":
        return np.array_equal(ours, theirs), f"{ours.tolist()} against {theirs.tolist()}"
    error = relative_error(ours, theirs)
    return error <= TOLERANCE, f"{ours.size:,} values, relative L2 error {error:.1e}"


def check(client, folder):
    if client == "silero-vad" and not (folder / "speech.npy").exists():
        results_of("piper-tts", folder)
    theirs, report = results_of(client, folder), folder / "exec.json"
    ours = results_of(client, folder, [sys.executable, "-m", "refrt", "exec", "--json", str(report), "--"])
    sessions = len(json.loads(report.read_text())["sessions"])
    verdicts = {"sessions on refrt": (sessions > 0, sessions)} | {n: verdict(ours[n], theirs[n]) for n in theirs}
    for name, (passed, detail) in verdicts.items():
        print(f"{'ok' if passed else 'FAILED':6} {client}: {name}: {detail}")
    return all(passed for passed, _ in verdicts.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("clients", nargs="*", metavar="CLIENT", help=", ".join(CLIENTS))
    parser.add_argument("--as-client", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.clients) - set(CLIENTS):
        parser.error(f"there is no client {min(unknown)}")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if file := arguments.as_client:
        np.savez(file, **CLIENTS[arguments.clients[0]](file.with_name("speech.npy")))
        return
    with tempfile.TemporaryDirectory() as folder:
        passed = [check(client, Path(folder)) for client in arguments.clients or CLIENTS]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
