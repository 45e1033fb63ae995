"""One module for each command."""

from refrt.cli.commands import (
    bench,
    check,
    compare,
    compile,
    conformance,
    convert,
    diff,
    ep,
    exec,
    fuzz,
    inspect,
    report,
    run,
)

COMMANDS = (run, inspect, check, bench, exec, conformance, report, diff, compare, fuzz, convert, compile, ep)
"""In the order in which `refrt --help` lists them."""
