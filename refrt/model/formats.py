"""Tells by its content what a file is: a model in one of ONNX's text formats, or something that is no model at all."""

import io
import json
import re

import onnx

from refrt.errors import InvalidModelError, RefrtError, quoted
from refrt.model import native

HEAD = 4096
"""How many of a file's first bytes these functions look at."""

BINARY_START = b"\x08"
"""The tag of the IR version, with which a binary model starts."""

_MAX_REASON_LENGTH = 300
_SUFFIXES = {
    "onnxtxt": (".onnxtxt", ".onnxtext"),
    "textproto": (".txtpb", ".textproto", ".prototxt", ".pbtxt"),
    "json": (".json", ".onnxjson"),
}
# A text starts with one of the model's fields, in any order.
_FIELD = "|".join(name for field in onnx.ModelProto.DESCRIPTOR.fields for name in (field.name, field.json_name))
_OPENINGS = {
    "onnxtxt": rf"<\s*({_FIELD})\s*:",
    "textproto": rf"({_FIELD})\s*[:{{]",
    "json": rf'\{{\s*"({_FIELD})"',
}
# What a download or a clone leaves in a file's place.
_PLACEHOLDERS = {
    r"version https://git-lfs": "a Git LFS pointer, not the file itself.\nRun `git lfs pull`, or download the file",
    r"[./]*(git)?/annex/objects/": "a git-annex pointer, not the file itself.\nRun `git annex get`",
    r"(?is)\s*(<[!?].*?)?<(!doctype html|html|head|body|meta|title)[\s>]": (
        "an HTML page.\nDownload the raw file, not the page that shows it"
    ),
}
_EXPORT = "Export the model to ONNX"
_OTHER_FORMATS = {
    rb".{4}ORTM": "in onnxruntime's own .ort format.\nUse the .onnx file it was made from",
    rb".{4}TFL3": "a TFLite model, but this needs an ONNX one.\nRun `refrt convert` on it",
    rb"PK\x03\x04": "a zip archive, perhaps a PyTorch or Keras checkpoint.\nUnpack it, or export the model to ONNX",
    rb"\x1f\x8b": "a gzip archive.\nUnpack it first",
    rb"BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "a compressed archive.\nUnpack it first",
    rb"[^\x08].{256}ustar": "a tar archive.\nUnpack it first",
    rb"GGUF": f"a GGUF file.\n{_EXPORT}",
    rb"\x89HDF": f"an HDF5 file.\n{_EXPORT}",
    rb'.{4}\0{4}\{"': f"a safetensors file, which holds weights but no graph.\n{_EXPORT}",
    rb"\x80[\x02-\x05]": f"a Python pickle, which refrt never opens.\n{_EXPORT}",
    rb"\x93NUMPY": "a NumPy array.\nGive the model's file instead",
}


def refuse_impostors(head: bytes, label: str) -> None:
    if not head:
        raise InvalidModelError(f"{label} is empty.\nDownload or export it again.")
    refuse_placeholders(head, label)
    for pattern, what in _OTHER_FORMATS.items():
        if re.match(pattern, head, re.DOTALL):
            raise InvalidModelError(f"{label} is {what}.")


def refuse_placeholders(head: bytes, label: str) -> None:
    text = _decoded(head)
    for pattern, what in _PLACEHOLDERS.items():
        if re.match(pattern, text):
            raise InvalidModelError(f"{label} is {what}.")


def text_format(head: bytes, suffix: str) -> str | None:
    """Which text format a file has, if any. Its suffix decides only where its opening does not."""
    if head.startswith(BINARY_START):
        return None
    text = re.sub(r"(?m)^\s*#.*$", "", _decoded(head)).lstrip()
    by_content = (form for form, opening in _OPENINGS.items() if re.match(opening, text))
    by_name = (form for form, suffixes in _SUFFIXES.items() if suffix.lower() in suffixes)
    return next(by_content, None) or next(by_name, None)


def parse_text(data: bytes, form: str, label: str) -> bytes:
    """The serialized model."""
    try:
        text = _decoded(data, errors="strict")
        if form == "onnxtxt":
            return native.parse_text(text)
        return onnx.load_model_from_string(text, format=form).SerializeToString()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidModelError(f"line {line} of {label} is not UTF-8.\nSave the file as UTF-8.") from error
    except RefrtError:
        raise
    except Exception as error:  # Each parser has its own kinds.
        raise InvalidModelError(f"{label} is not a model in ONNX's {form} format: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    """One printable line. A parser quotes the text, whose lines can be endless."""
    reason, half = " ".join(str(error).split()), _MAX_REASON_LENGTH // 2
    reason = reason if len(reason) < _MAX_REASON_LENGTH else f"{reason[:half]} ... {reason[-half:]}"
    return "".join(character if character.isprintable() else "?" for character in reason)


def unreadable(head: bytes, label: str) -> InvalidModelError:
    """The error for a file in no known format. A failed download often leaves a line of text that says why."""
    text = _decoded(head).strip()
    if text and "\ufffd" not in text[:-1] and "".join(text.split()).isprintable():
        return InvalidModelError(
            f"{label} is not an ONNX model, but text that starts with {quoted(text.splitlines()[0])}.\n"
            "Download or export it again."
        )
    return InvalidModelError(
        f"{label} is not an ONNX model, or is damaged.\nGive a file that an ONNX exporter or a TFLite converter wrote."
    )


def _decoded(data: bytes, errors: str = "replace") -> str:
    """The library tells UTF-8 from UTF-16 and UTF-32, with or without a mark, and takes any line ends."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()
