"""Cases on disk and in onnx: those that the check writes for its findings, and those that it reads."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Sequence

from refrt.errors import RefrtError
from refrt_conformance import folders
from refrt_conformance.arbiter.trial import Arbiter, Trial
from refrt_conformance.case import Case, Content, DataSet, Suite
from refrt_conformance.plugins.hosting import proto_of
from refrt_conformance.plugins.jobs import USES, Job
from refrt_conformance.randomness import with_inner_nodes
from refrt_conformance.results import Status
from refrt_conformance.runner import judge_case

_USE_KEY = "refrt.ep_check.v1"
"""In a finding's model, it names the use that failed."""
_FOLDED = frozenset({"Constant", "ConstantOfShape"})


def finding_files(trial: Trial, use: str) -> dict[str, bytes] | None:
    """A case folder without a tolerance, so that the judge decides. None if the inputs are meant to be invalid."""
    model = proto_of(trial)
    model.metadata_props.add(key=_USE_KEY, value=use)
    try:
        runs = Arbiter(trial).runs
    except RefrtError:
        return None
    files = folders.case_files(Content(model, [DataSet(run.feeds, run.outputs) for run in runs]))
    return {name: content for name, content in files.items() if name != "data.json"}


def as_work(case: Case) -> Case | Job:
    """A finding's folder is put to the use that failed."""
    with contextlib.suppress(RefrtError):  # The case then fails by itself.
        content = case.load()
        use = next((entry.value for entry in content.model.metadata_props if entry.key == _USE_KEY), None)
        if use in USES:
            trial = Trial(content.model, [data_set.feeds for data_set in content.data_sets])
            return Job(case.name, case.operator, case.dtype, lambda: [trial], use)
    return case


def onnx_cases(suite: Suite, operators: Collection[str], by_the_judge: bool) -> Sequence[Case]:
    """Those of onnx's own that need no other operators. Their tolerances allow for no coarser precision."""

    def fits(case: Case) -> bool:
        needed = {node.op_type for node in with_inner_nodes(case.load().model.graph.node)}
        return not needed.isdisjoint(operators) and needed <= {*operators, *_FOLDED}

    return [
        dataclasses.replace(c, load=functools.partial(_content, c, by_the_judge)) for c in filter(fits, suite.cases)
    ]


def _content(case: Case, by_the_judge: bool) -> Content:
    """A few cases expect what their own graph cannot give, so that the reference kernels fail them too."""
    if by_the_judge or judge_case("refrt:reference", case)[0] == Status.WRONG:
        return dataclasses.replace(case.load(), states_tolerance=False)
    return case.load()
