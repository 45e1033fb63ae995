"""The `refrt` command. Each module of `commands` adds its own with `register(app)`, and imports the runtime lazily."""

import atexit
import gc
import inspect
import io
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated

import typer

from refrt._files import signals
from refrt._version import __version__
from refrt.cli.commands import COMMANDS
from refrt.cli.output import FAILED, discard, remark
from refrt.errors import RefrtError

# A plugin may hang within their own process, where Python could then run no handler. They keep SIGTERM's default.
_PLUGIN_HOSTS = ("run", "inspect", "compile")


def build_app() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for command in COMMANDS:
        command.register(app)
    _list_whole_sentences(app)
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(f"refrt {__version__}")
        raise typer.Exit


def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run ONNX and TFLite models, settle what they should compute, and gate regressions.

    The exit status is 0 when all is fine, 1 for a finding, and 2 when the job could not be done.
    """
    if context.invoked_subcommand not in _PLUGIN_HOSTS:
        context.with_resource(signals.exiting())


def _list_whole_sentences(app: typer.Typer) -> None:
    """In its list of commands, typer cuts a description off after one line, unless it is given as the short one."""
    for command in app.registered_commands:
        command.short_help = (inspect.getdoc(command.callback) or "").partition("\n\n")[0]
    for group in app.registered_groups:
        if group.typer_instance is not None:
            _list_whole_sentences(group.typer_instance)


def main(arguments: Sequence[str] | None = None) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    atexit.register(gc.freeze)  # Python's last searches for cycles take longer than a small model's whole run.
    _leave_exec()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the locale cannot spell is no failure.
    try:
        build_app()(args=arguments, prog_name="refrt")
    except (RefrtError, MemoryError, OSError) as error:
        remark(f"{type(error).__name__}: {error}")
        _flush_or_discard_output()
        sys.exit(FAILED)
    except Exception:  # A fault of refrt's own. Python would exit with 1, which here means a finding.
        from refrt._requirements import explanation, outdated_packages

        traceback.print_exc()
        if outdated := outdated_packages():
            remark(explanation(outdated))
        sys.exit(FAILED)


def _flush_or_discard_output() -> None:
    """Python flushes again as it ends, and would answer a full disk with a second message and a status of its own."""
    try:
        print(end="", flush=True)
    except OSError:
        discard(sys.stdout)


def _leave_exec() -> None:
    """Started by a program under `refrt exec`, a command must still find the real onnxruntime as its oracle."""
    os.environ.pop("REFRT_EXEC", None)
    sys.meta_path[:] = [finder for finder in sys.meta_path if not hasattr(finder, "refrt_exec")]
