"""`refrt ep check` on the sample plugin, and on variants with one bug each.

To save time, each bug is looked for only in the case that should find it. That case is the default run's own, with the
same data, since it is made from what the default run finds the sound plugin to claim.
"""

import contextlib
import json
import platform
from multiprocessing import forkserver
from xml.etree import ElementTree

import pytest

from refrt.cli.commands.ep import checking
from refrt_capi.check import contract
from refrt_capi.check.holdings import checked_heap
from refrt_capi.check.subject import Subject
from refrt_conformance import workers
from refrt_conformance.arbiter.precision import STRICT
from refrt_conformance.case import Suite
from refrt_conformance.diff.hearing import quietly
from refrt_conformance.plugins import claims, diagnosis, jobs
from refrt_conformance.plugins.course import Course
from refrt_conformance.suites import load_suites
from tests.capi import bugs
from tests.cli.calling import call

CASES = bugs.OF_RESULTS | bugs.OF_CONDUCT
CLAIM_MORE = ("one_type", "attribute_dropped")
NO_CASES = Suite("none", [])
CONTRACT = list(contract.CHECKS)

pytestmark = pytest.mark.skipif(
    (platform.libc_ver()[0], platform.machine()) != ("glibc", "x86_64"), reason="some bugs are written for these"
)


@pytest.fixture(scope="module", autouse=True)
def own_server():
    """The command starts the server of its workers with a checked heap, unless one is running."""
    forkserver._forkserver._stop()
    yield
    forkserver._forkserver._stop()


@pytest.fixture(autouse=True)
def only_generated_cases(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(contract, "CHECKS", [])
    monkeypatch.setattr(checking, "load_suites", lambda folders=(): load_suites((), folders) if folders else NO_CASES)


@pytest.fixture(scope="module")
def default_claims(own_server, library):
    with checked_heap():
        workers.warm_up("refrt_conformance.plugins.preload")
    with contextlib.closing(Course(Subject(str(library), ()), 60, STRICT, print, jobs=1)) as course:
        return course.discover(claims.cells_by_operator(), quietly, until_first=False)


@pytest.fixture(scope="module")
def default_jobs(default_claims):
    return jobs.generate(default_claims, is_exact=True)


@pytest.fixture
def known_claims(default_claims, default_jobs, monkeypatch):
    def discover(course, *_, **__):
        course.record("claims", contract.Outcome())
        return default_claims

    monkeypatch.setattr(Course, "discover", discover)
    monkeypatch.setattr(jobs, "generate", lambda *_, **__: default_jobs)


def check(library, case, *arguments):
    return call("ep", "check", library, "-k", case, *arguments, "--json", "-")


@pytest.mark.parametrize("name", CASES)
def test_a_bug_is_found_and_named(builder, name, request, monkeypatch):
    case, words, changes = CASES[name]
    if name not in CLAIM_MORE:
        request.getfixturevalue("known_claims")
    if name.endswith("_partition"):  # It takes long to find that they cannot shrink much.
        monkeypatch.setattr(diagnosis, "_SHRINK_SECONDS", 0.1)
    if "onnxruntime" in case:
        pytest.importorskip("onnxruntime")
    result = check(builder.build(name, *changes), case, "--operator=Sub", *["--timeout", "3"] * (name == "hang"))
    assert (result.status, result.report["passed"]) == (1, False), result.err
    (finding,) = result.report["findings"]
    assert finding["cases"] == [case]
    assert words in " ".join([finding["detail"], finding["model"], *finding["causes"]])


@pytest.mark.parametrize("name", bugs.OF_THE_CONTRACT)
def test_a_breach_of_the_contract_is_found_and_named(builder, name, monkeypatch, known_claims):
    check_name, words, changes = bugs.OF_THE_CONTRACT[name]
    monkeypatch.setattr(contract, "CHECKS", [check_name] * (check_name != "loading"))
    result = check(builder.build(name, *changes), "Neg_13_float32_scalar")
    entry = next(entry for entry in result.report["checks"] if entry["name"] == check_name)
    assert (result.status, entry["status"]) == (1, "failed")
    assert words in " ".join(entry["findings"])


def test_the_sound_plugin_passes_wherever_a_bug_is_found(library, monkeypatch, known_claims):
    monkeypatch.setattr(contract, "CHECKS", CONTRACT)
    cases = {bug.case for name, bug in CASES.items() if name not in CLAIM_MORE}
    result = call("ep", "check", library, *(f"-k{case}" for case in cases), "--json", "-")
    assert {case["name"]: case["status"] for case in result.report["cases"]} == dict.fromkeys(cases, "pass")
    assert {entry["status"] for entry in result.report["checks"]} == {"passed"}
    assert result.report["claims"] == {name: ["float32"] for name in ("Add", "Mul", "Neg", "Relu", "Sub")}
    assert result.status == 0


@pytest.mark.parametrize("name", ["overrun", "negative_zero"])
def test_a_finding_is_a_folder_that_shows_it_again(builder, library, name, known_claims):
    case, words, changes = CASES[name]
    broken = builder.build(name, *changes)
    folder = check(broken, case).report["findings"][0]["folder"]
    again = call("ep", "check", broken, "--cases", folder)
    assert (again.status, words in again.out) == (1, True)
    assert call("ep", "check", library, "--cases", folder).status == 0


def test_a_finding_is_shrunk(builder, known_claims):
    finding = check(builder.build("tail", *CASES["tail"].changes), "Sub_14_float32_changing").report["findings"][0]
    assert finding["model"] == "y0 = Sub(x0, x1), for x0: float32[513], x1: float32[513]"
    assert "right before element 512 of 513" in finding["causes"][-1]


def test_an_error_of_one_node_is_not_blamed_on_fusion(builder, known_claims):
    picky = builder.build("picky", "program.c", bugs.LAUNCH, f'if (!a->rank) return fail("a scalar"); {bugs.LAUNCH}')
    (finding,) = check(picky, "graph_float32_all_sizes").report["findings"]
    assert (finding["model"].count(" = "), finding["causes"]) == (1, [])


def test_handles_that_lie_far_apart_are_not_taken_for_addresses(builder, known_claims):
    """Each of this plugin's handles leads to a header, so one with an offset leads nowhere."""
    plain = "(void*)((uintptr_t)address & ~DEVICE_BIT)"
    handles = builder.build(
        "handles",
        *("device.c", "} Block;", "void *data, *spare; } Block;"),
        *("device.c", "block->size = size;", "block->size = size; block->data = block + 1;"),
        *("device.c", plain, f"(uintptr_t)address & DEVICE_BIT ? ((Block*){plain})[-1].data : (void*)address"),
    )
    assert check(handles, "Sub_14_float32_plain").status == 0


def test_a_plugin_that_claims_nothing_fails_whatever_is_expected(builder, tmp_path):
    idle = builder.build("idle", "ep.c", "if (!status) status = claim(", "if (0) status = claim(")
    for arguments in ([], ["--contract-only"], ["--expect", "known.toml", "--update"]):
        result = call("ep", "check", idle, "--operator", "Add", *arguments)
        assert (result.status, "it claims nothing" in result.out) == (1, True)
    assert not (tmp_path / "known.toml").exists()


def test_the_gate_passes_what_is_known_and_stops_what_is_new(builder, library, tmp_path, known_claims):
    def gate(library, *arguments):
        return check(library, "Neg_13_float32_ieee", "--expect", "known.toml", *arguments)

    zeros = builder.build("negative_zero", *CASES["negative_zero"].changes)
    assert (gate(zeros, "--update").status, gate(zeros).status) == (0, 0)
    assert gate(library, "--strict").status == 1
    result = gate(builder.build("subnormals", *CASES["subnormals"].changes), "--junit", "r.xml", "--html", "r.html")
    failed = [case.get("name") for case in ElementTree.parse(tmp_path / "r.xml").iterfind(".//testcase[failure]")]
    assert (result.status, failed) == (1, ["Neg_13_float32_ieee_subnormals"])
    assert json.dumps(failed[0]) in (tmp_path / "r.html").read_text()


def test_options_reach_the_plugin(library):
    result = check(library, "Neg", "--option", "fuse=no")
    assert (result.status, "not a whole number" in result.err) == (1, True)
