"""The arguments that commands share, and what they mean: the model, its feeds, and how its session is made."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from refrt._files import signals, write_atomically
from refrt.errors import InvalidInputError, listed, quoted

if TYPE_CHECKING:
    from refrt_conformance.arbiter.precision import Standard

_STANDARD_INPUT = Path("/dev/stdin")
_SPOOL_PREFIX = "refrt-pipe-"
_MAX_DIGITS = 18  # Any such size fits an int64.


def spooled(context: typer.Context, path: Path | None) -> Path | None:
    """A model that comes through a pipe is kept in a file while the command runs, since commands read it again."""
    if path == Path("-"):
        path = _STANDARD_INPUT
    if path is None or not os.path.exists(path) or _is_lasting(path):
        return path
    from refrt.model.source import read_file

    context.with_resource(signals.exiting())
    copy = Path(context.with_resource(tempfile.TemporaryDirectory(prefix=_SPOOL_PREFIX)), path.name)
    write_atomically(copy, read_file(path))
    return copy


def _is_lasting(path: Path) -> bool:
    """Whether the path can be read again, by workers too. One that names a descriptor means another file to them."""
    is_descriptor = path == _STANDARD_INPUT or path.parent in (Path("/dev/fd"), Path("/proc/self/fd"))
    return not is_descriptor and (path.is_file() or path.is_dir())


def is_spooled(model: Path) -> bool:
    """Whether the model came through a pipe, so that its folder goes away with the command."""
    return model.parent.name.startswith(_SPOOL_PREFIX)


Model = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL", help="An ONNX or TFLite file, or - for standard input.", readable=False, callback=spooled
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="[NAME=]FILE",
        help="A .npy, .npz, .pb or .json file, or a test-data folder. Inputs left without one are generated.",
    ),
]
Dims = Annotated[
    list[str] | None, typer.Option("--dim", metavar="NAME=SIZE", help="The size of a named dimension. Repeatable.")
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="INPUT=SIZES", help="A generated input's shape, as in x=1,3,64,64. Repeatable."),
]
Seed = Annotated[int, typer.Option("--seed", min=0, metavar="N", help="The seed of generated inputs.")]

Providers = Annotated[
    list[str] | None,
    typer.Option(
        "--provider", "-p", metavar="NAME", help="reference, jit, cuda or plugin:PATH. Repeatable; the first leads."
    ),
]
ProviderOptions = Annotated[
    list[str] | None,
    typer.Option("--option", metavar="KEY=VALUE", help="An option of the first --provider. Repeatable."),
]
PluginOptions = Annotated[
    list[str] | None, typer.Option("--option", metavar="KEY=VALUE", help="An option of the plugin. Repeatable.")
]
Device = Annotated[str | None, typer.Option("--device", metavar="DEVICE", help="auto, cpu, gpu or gpu:INDEX.")]
Optimization = Annotated[str, typer.Option("--optimization", metavar="LEVEL", help="none, basic or all.")]
DisabledPasses = Annotated[
    list[str] | None, typer.Option("--disable-pass", metavar="NAME", help="Switch a pass or fusion off. Repeatable.")
]
Threads = Annotated[
    int | None, typer.Option("--threads", min=1, metavar="N", help="Threads for one run. The default is one a core.")
]
Precision = Annotated[
    str, typer.Option("--precision", metavar="NAME", help="model, or float64 to compute the same graph in double.")
]
_JUDGED_AT = "Allow a backend to compute in float32, tf32, float16 or bfloat16, whatever the model's types."
JudgedAt = Annotated[str, typer.Option("--precision", metavar="NAME", help=_JUDGED_AT)]
CheckedAt = Annotated[str, typer.Option("--check-precision", metavar="NAME", help=_JUDGED_AT)]
Signature = Annotated[str | None, typer.Option("--signature", metavar="NAME", help="The TFLite signature to use.")]
Strict = Annotated[bool, typer.Option("--strict", help="Fail if a node falls back on another provider.")]
AllowNativeCode = Annotated[
    bool, typer.Option("--allow-native-code", help="Run the compiled code in a model's EPContext nodes.")
]


def session_arguments(
    providers: Sequence[str] | None, provider_options: Sequence[str] | None, **others: Any
) -> dict[str, Any]:
    """The keywords for `refrt.load`. What the user did not set is left to its defaults."""
    options = parse_pairs(provider_options, "--option", "KEY=VALUE")
    if options and not providers:
        raise InvalidInputError("--option belongs to a provider, but none is named.\nAdd --provider NAME.")
    chosen = [(providers[0], options), *providers[1:]] if providers else None
    return {name: value for name, value in {"providers": chosen, **others}.items() if value is not None}


def backends(names: Sequence[str], plugin_options: Sequence[str] | None) -> list[str]:
    """The names of backends, with the options in those that run a plugin."""
    from refrt_conformance.backends.plugin_names import with_options

    return with_options(names, parse_pairs(plugin_options, "--option", "KEY=VALUE"))


def gather_feeds(
    model: str | os.PathLike[str],
    inputs: Sequence[str] | None,
    dims: Sequence[str] | None,
    shapes: Sequence[str] | None = None,
    seed: int = 0,
    signature: str | None = None,
) -> dict[str, Any]:
    """The feeds in the user's files, and generated ones for the inputs that those leave out."""
    from refrt._feeds import interface, read_feeds

    given = read_feeds(inputs, interface(model, signature)[0]) if inputs else {}
    return complete_feeds(model, given, dims, shapes, seed, signature)


def gather_data_sets(
    model: str | os.PathLike[str],
    inputs: Sequence[str] | None,
    dims: Sequence[str] | None,
    shapes: Sequence[str] | None = None,
    seed: int = 0,
) -> list[dict[str, Any]]:
    """`gather_feeds` for each data set that the user gives. There is at least one."""
    from refrt._feeds import interface, read_feed_sets

    given = read_feed_sets(inputs, interface(model)[0]) if inputs else [{}]
    return [complete_feeds(model, feeds, dims, shapes, seed + number, None) for number, feeds in enumerate(given)]


def complete_feeds(
    model: str | os.PathLike[str],
    given: dict[str, Any],
    dims: Sequence[str] | None,
    shapes: Sequence[str] | None,
    seed: int,
    signature: str | None,
) -> dict[str, Any]:
    """The `given` feeds, and generated ones for the other inputs."""
    from refrt._feeds import generate_feeds

    return generate_feeds(
        model, seed=seed, dims=_parse_dims(dims), shapes=_parse_shapes(shapes), given=given, signature=signature
    )


def _parse_dims(texts: Sequence[str] | None) -> dict[str, int]:
    pairs = parse_pairs(texts, "--dim", "NAME=SIZE, as in batch=4", last=True)
    return {name: _size(size, "--dim", name) for name, size in pairs.items()}


def _parse_shapes(texts: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for name, text in parse_pairs(texts, "--shape", "INPUT=SIZES, as in x=1,3,64,64", last=True).items():
        sizes = text.strip("[]() ").replace("x", ",").removesuffix(",")
        shapes[name] = tuple(_size(size, "--shape", name) for size in sizes.split(",")) if sizes else ()
    return shapes


def parse_pairs(texts: Sequence[str] | None, flag: str, form: str, last: bool = False) -> dict[str, str]:
    """KEY=VALUE arguments, cut at the first "=", or at the `last` where the key is a model's name for something."""
    pairs: dict[str, str] = {}
    for text in texts or ():
        key, sign, value = text.rpartition("=") if last else text.partition("=")
        if not sign or not key:
            raise InvalidInputError(f"{flag} cannot use {quoted(text)}.\nWrite {form}.")
        if pairs.setdefault(key, value) != value:
            raise InvalidInputError(f"{flag} gives {quoted(key)} two values.\nLeave one of them out.")
    return pairs


def _size(text: str, flag: str, name: str) -> int:
    if not text.strip().isdecimal() or len(text) > _MAX_DIGITS:
        raise InvalidInputError(
            f"{flag} gives {quoted(name)} the size {quoted(text)}.\nWrite a whole number that is 0 or more."
        )
    return int(text)


def standard(precision: str) -> "Standard":
    """What the judge holds a backend to."""
    from refrt_conformance.arbiter.precision import Precision, Standard

    if precision not in list(Precision):
        raise InvalidInputError(
            f"there is no precision {quoted(precision)}.\nGive one of {listed(map(str, Precision))}."
        )
    return Standard(Precision(precision))
