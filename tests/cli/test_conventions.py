"""What holds for every command: help, pipes, failing streams, and that no input is replaced."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from refrt._samples import digits
from tests.cli.calling import call
from tests.support import shared_data

RUN = ["run", digits.MODEL, "-p", "reference"]


def launch(*arguments, **streams):
    """The command in a process of its own."""
    command = [sys.executable, "-m", "refrt", *map(str, arguments)]
    return subprocess.run(command, stderr=subprocess.PIPE, **{"stdout": subprocess.PIPE, **streams})


def test_help_loads_no_runtime():
    check = "import sys, refrt.cli; refrt.cli.build_app(); print({'onnx', 'onnx_ir', 'llvmlite'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"


@pytest.mark.parametrize("group", [[], ["ep"]])
def test_commands_are_listed_with_whole_sentences(group):
    assert "..." not in call(*group, "-h").out.split("Commands:")[1]


@pytest.mark.parametrize(
    "command",
    [
        *("run {}", "inspect {}", "bench {}", "diff {}", "compare {} other.onnx", "compile {}", "convert {} new.onnx"),
        *("check {}", "conformance --expect {}", "ep info {}", "ep check {}"),
    ],
)
def test_a_report_never_replaces_what_is_read(command):
    shutil.copy(digits.MODEL, "m.onnx")
    Path("link.onnx").symlink_to("m.onnx")
    result = call(*command.format("m.onnx").split(), "--json", "link.onnx")
    assert (result.status, Path("m.onnx").read_bytes()) == (2, digits.MODEL.read_bytes())
    assert '"link.onnx"' in result.err


def test_a_model_from_standard_input_reaches_the_workers():
    with digits.MODEL.open("rb") as model:
        done = launch("bench", "-", "-p", "reference", "--rounds", 1, "--runs", 1, stdin=model)
    assert done.returncode == 0, done.stderr


def test_convert_reads_a_pipe():
    model = shared_data("tflite") / "resnet8_int8.tflite"
    done = launch("convert", "-", "piped.onnx", input=model.read_bytes())
    assert (done.returncode, call("convert", model, "direct.onnx").status) == (0, 0), done.stderr
    assert Path("piped.onnx").read_bytes() == Path("direct.onnx").read_bytes()


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def test_the_job_is_finished_when_nobody_reads_on(closed_pipe):
    done = launch(*RUN, "--save", "y.npy", stdout=closed_pipe)
    assert (done.returncode, done.stderr, np.load("y.npy").shape) == (0, b"", (1, 10))


def test_a_report_that_does_not_arrive_is_a_failure(closed_pipe):
    done = launch(*RUN, "--json", "-", stdout=closed_pipe)
    assert done.returncode == 2
    assert done.stderr.endswith(b"cannot write the report to standard output: Broken pipe.\n")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_disk_is_one_line():
    with open("/dev/full", "wb") as full:
        done = launch(*RUN, stdout=full)
    assert (done.returncode, done.stderr) == (2, b"OSError: [Errno 28] No space left on device\n")
