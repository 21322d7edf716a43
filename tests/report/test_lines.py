"""Whatever a line is given, it is JSON that a pipe takes in one piece."""

import json
import select
import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st

from egress_proxy.report.lines import fit

TEXTS = st.builds(lambda piece, times: piece * times, st.text(max_size=3), st.integers(0, 30_000))


@given(st.lists(TEXTS, max_size=6))
def test_only_long_values_are_cut_and_in_a_bounded_number_of_steps(texts):
    fields, steps = {"status": 200, **{f"field {place}": text for place, text in enumerate(texts)}}, []
    line = fit(fields, lambda each: steps.append(None) or json.dumps(each).encode())
    assert len(line + b"\n") <= select.PIPE_BUF and len(steps) <= 1 + 40 * len(texts)
    kept = json.loads(line)
    assert kept.keys() == fields.keys()
    assert all(kept[name] == value for name, value in fields.items() if len(json.dumps(value)) < 200)


def test_standard_error_is_bounded_too_whoever_writes():
    program = """
import logging, structlog, warnings
from egress_proxy.report.diagnostics import diagnostics
with diagnostics():
    structlog.get_logger().error("ours", exc_info=ValueError("x" * 60_000))
    logging.getLogger("library").warning("x" * 60_000)
    warnings.warn("x" * 60_000)
"""
    lines = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, check=True
    ).stderr.splitlines()
    assert [json.loads(line)["event"] for line in lines] == ["ours", "a library warns", "a library warns"]
    assert max(map(len, lines)) < select.PIPE_BUF
