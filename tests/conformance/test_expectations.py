from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from refrt.errors import InvalidInputError
from refrt_conformance.expectations import Expectations
from refrt_conformance.results import Flaw, Result, Status
from tests.support import ROOT

TEXT = """# Our gate.
version = 1

[mine]
corpus = 5  # Grows with the suite.

# About sums.
[[mine.known]]
result = "wrong"
reason = "It sums in double."
cases = [
    "sum_*",  # All of them.
]

[[mine.known]]
result = ["error", "pass"]
reason = "It needs a locale."
cases = ["text"]

[[mine.known]]
result = "crash"
reason = "A null pointer."
cases = ["pool"]
"""
NOW = {"sum_a": "wrong", "sum_b": "wrong", "text": "error", "pool": "crash", "relu": "pass"}


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "known.toml"
    path.write_text(TEXT)
    return path


def results(statuses, backend="mine"):
    return [Result(backend, name, Status(status), f"no kernel for '{name}'") for name, status in statuses.items()]


def measured(statuses, flaw, backend="mine"):
    wrong = {"y": flaw, 'a "b".c': Flaw(form=True)}
    return [replace(r, flaws=wrong if r.status == "wrong" else None) for r in results(statuses, backend)]


@pytest.mark.parametrize(
    ("case", "status", "verdict"),
    [
        ("relu", "pass", "fine"),
        ("relu", "wrong", "regression"),
        ("relu", "declined", "regression"),
        ("sum_a", "wrong", "known"),
        ("sum_a", "crash", "regression"),
        ("sum_a", "pass", "new pass"),
        ("text", "pass", "fine"),
        ("text", "error", "known"),
    ],
)
def test_verdicts(file, case, status, verdict):
    assert Expectations(file).judge(Result("mine", case, Status(status))).verdict == verdict


@pytest.mark.parametrize(
    ("backend", "cases", "words"),
    [
        ("mine", list(NOW)[1:], "shrunk from 5 cases to 4"),
        ("mine", ["sum_a", "sum_b", "text", "relu", "other"], 'no case "pool"'),
        ("theirs", list(NOW), 'not "theirs"'),
    ],
)
def test_a_lesser_corpus_is_refused(file, backend, cases, words):
    Expectations(file).check_corpus("mine", [*NOW, "a new one"])
    with pytest.raises(InvalidInputError, match=words):
        Expectations(file).check_corpus(backend, cases)


@pytest.mark.parametrize("ran", [NOW, {"sum_a": "wrong"}, {"text": "pass"}])
def test_an_update_without_news_changes_nothing(file, ran):
    Expectations(file).update(results(ran), NOW)
    assert file.read_text() == TEXT


def test_an_update_records_the_news_and_keeps_the_comments(file):
    now = NOW | {"sum_b": "pass", "pool": "pass", "relu": "unsupported", "tanh": "unsupported", "odd[1]*": "wrong"}
    now["odd1x"] = "pass"
    Expectations(file).update(results(now) + results({"relu": "declined"}, "refrt:jit"), now)
    known, text = Expectations(file), file.read_text()
    assert {known.judge(result).verdict for result in results(now)} == {"fine", "known"}
    assert known.known("mine", "sum_a").reason == "It sums in double."
    assert known.known("mine", "tanh") is known.known("mine", "relu")
    assert known.known("mine", "tanh").reason == "Not explained yet: no kernel for …"
    assert known.known("refrt:jit", "relu").results == {"declined"}
    assert "null pointer" not in text
    for comment in ("# Our gate.", "corpus = 8  # Grows with the suite.", "# About sums.", "# All of them."):
        assert comment in text
    known.check_corpus("mine", now)


def test_an_update_keeps_what_was_written_during_the_run(file):
    known, edited = Expectations(file), TEXT.replace("A null pointer.", "A dangling pointer.")
    file.write_text(edited)
    assert known.update(results(NOW), NOW) == 0
    assert file.read_text() == edited


def test_another_suite_may_not_erase_the_reasons(file):
    Expectations(file).check_suite("mine", ["sum_z"])
    Expectations(file).check_suite("theirs", ["other"])
    with pytest.raises(InvalidInputError, match="none of the 3 groups"):
        Expectations(file).check_suite("mine", ["other"])


@pytest.mark.parametrize(
    "text",
    [
        "",
        TEXT.rstrip(),
        TEXT.replace("# About sums.", "[theirs]\ncorpus = 1"),
        TEXT.replace('cases = ["text"]', 'cases = ["text"]\n[theirs]\ncorpus = 1'),
        "version = 1\nmine = {corpus = 5}",
        'version = 1\nmine.corpus = 5\nmine.known = [{result = "wrong", reason = "Sums.", cases = "sum_*"}]',
    ],
    ids=["empty", "no last newline", "groups apart", "groups on both sides", "inline", "dotted"],
)
def test_an_update_holds_in_any_layout(file, text):
    file.write_text(text)
    now = NOW | {"sum_b": "pass", "pool": "pass", "relu": "timeout", "tanh": "wrong"}
    for backend in ("mine", "command:a 'b.c'", "mine"):
        Expectations(file, create=True).update(ran := measured(now, Flaw(1, 0.01), backend), now)
        assert {Expectations(file).judge(result).verdict for result in ran} == {"fine", "known"}
        worse = [Expectations(file).judge(result) for result in measured(now, Flaw(1, 0.1), backend)]
        assert {item.result.case for item in worse if item.worsening} == {"sum_a", "tanh"}
        Expectations(file).check_corpus(backend, now)
        now["pool"] = "crash"
    Expectations(file).update(results(dict.fromkeys(now, "pass")), now)
    assert Expectations(file).judge(measured({"tanh": "wrong"}, Flaw(1, 0.01))[0]).verdict == "regression"


def test_a_new_case_cannot_cover_for_one_that_has_vanished(file):
    Expectations(file).update(ran := measured(NOW, Flaw(1, 0.01)), NOW)
    known = Expectations(file)
    assert not list(known.gaps(ran, NOW))
    with pytest.raises(InvalidInputError, match="not the same ones"):
        known.check_corpus("mine", NOW.keys() ^ {"relu", "tanh"})
    assert "grown by 1 case" in "".join(known.gaps(ran, NOW.keys() ^ {"relu", "tanh", "sin"}))


def test_a_fault_cannot_creep_through_updates(file):
    Expectations(file).update(measured(NOW, Flaw(1, 0.01)), NOW)
    recorded = file.read_text()
    assert Expectations(file).update(measured(NOW, Flaw(1, 0.03)), NOW) == 0
    assert file.read_text() == recorded
    assert Expectations(file).update(measured(NOW, Flaw(1, 0.09)), NOW) == 2
    Expectations(file).update(measured(NOW, Flaw(1, 0.001)), NOW)
    assert Expectations(file).judge(measured(NOW, Flaw(1, 0.01))[0]).worsening


@pytest.mark.parametrize(
    "reason",
    [
        r"'C:\temp has  2 [spaces], 3.5e-4 … '",
        r'"See #12,\tand \u00e9 or é\u2028 \"here\".  "',
        '"""\nLine one.  \n\n  Line \\\n  two.\n[[mine.known]]\n"""',
        "'''Not explained yet, but see\n# this'''",
        '"Not explained yet: no kernel for … (Ann thinks it is the padding.)"',
    ],
)
@pytest.mark.parametrize("news", [{"relu": "crash"}, {"pool": "error", "sum_b": "pass"}])
def test_an_update_leaves_a_reason_exactly_as_it_was_written(file, reason, news):
    file.write_text(TEXT.replace('"A null pointer."', reason), encoding="utf-8")
    for _ in range(2):
        Expectations(file).update(measured(NOW | news, Flaw(1, 0.01)), NOW)
        assert f"reason = {reason}\n" in file.read_text(encoding="utf-8")


def test_comments_among_the_cases_outlive_a_neighbour(file):
    cases = '[\n    # First.\n    "pool",\n    # Second.\n    "relu",  # Third.\n]'
    file.write_text(TEXT.replace('["pool"]', cases))
    Expectations(file).update(results({"pool": "pass", "relu": "crash"}), NOW)
    assert file.read_text() == TEXT.replace('["pool"]', cases.replace('    "pool",\n', ""))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(file, encoding):
    file.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    Expectations(file).update(results(NOW), NOW)
    assert file.read_bytes() == TEXT.replace("\n", "\r\n").encode()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("version = 1", "", "has no version"),
        ("version = 1", "version = 3", "the version 3"),
        ("version = 1", "version = ", "not valid TOML"),
        ("corpus = 5", 'corpus = "5"', "needs `corpus`"),
        ('result = "crash"', 'result = "crashes"', "group 3 .* no valid `result`"),
        ('reason = "A null pointer."', "", "no `reason`"),
        ('cases = ["pool"]', 'case = ["pool"]', 'Did you mean "cases"'),
        ('cases = ["pool"]', "cases = [1]", "no `cases`"),
        ("mine", "onnx.reference", "in quotes"),
        ("[mine]", "[measured.mine]\nsum_a = {y = {error = nan}}\n[mine]", 'measure of "sum_a"'),
        ("[mine]", "[measured.mine]\nsum_a = 3\n[mine]", 'measure of "sum_a"'),
    ],
)
def test_a_faulty_file_is_explained(file, old, new, words):
    file.write_text(TEXT.replace(old, new))
    with pytest.raises(InvalidInputError, match=words):
        Expectations(file, create=True)


@pytest.mark.parametrize("path", sorted((ROOT / "conformance" / "expectations").glob("*.toml")), ids=lambda p: p.name)
def test_our_own_files_explain_every_result(path):
    Expectations(path)
    assert "Not explained yet" not in path.read_text(encoding="utf-8")


def test_updates_at_the_same_time_lose_nothing_and_leave_no_lock(tmp_path):
    path, names = tmp_path / "known.toml", [f"case_{number}" for number in range(16)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda name: Expectations(path, create=True).update(results({name: "wrong"}), names), names))
    assert all(Expectations(path).known("mine", name) for name in names)
    assert list(tmp_path.iterdir()) == [path]
