"""The runner of `make gpu-check`, on shell commands. It needs a process of its own."""

import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[3]
DRIVER = """
import sys
from pathlib import Path
from tests.gpu.check.runner import Step, run_steps
steps = [Step(**each) for each in {steps!r}]
sys.exit(not run_steps("part", steps, Path({folder!r}), {seconds}))
"""


def run(folder, *steps, seconds=200):
    """The exit status, and each step's outcome."""
    driver = DRIVER.format(steps=steps, folder=str(folder), seconds=seconds)
    status = subprocess.call([sys.executable, "-c", driver], cwd=ROOT)
    lines = (folder / "part.txt").read_text().splitlines()
    return status, [line.split(": ", 1)[1] for line in lines]


def step(script, **fields):
    return {"name": "it", "command": ["sh", "-c", script], "seconds": 100, **fields}


def test_results_are_on_disk_while_a_part_runs(tmp_path):
    reads_its_own_output = f"echo so far; until grep -q 'so far' {tmp_path}/part.log; do :; done"
    reads_the_last_result = f"grep 'it: passed' {tmp_path}/part.txt"
    steps = step(reads_its_own_output), step(reads_the_last_result), step("false", skip="why")
    assert run(tmp_path, *steps) == (0, ["passed", "passed", "skipped, as why"])


def test_only_a_needed_step_stops_the_rest(tmp_path):
    absent = step("", command=[str(tmp_path / "absent")])
    hanging = step("sleep 999", seconds=0.01)
    steps = step("exit 3"), absent, hanging, step("true"), step("false", needed=True), step("true")
    status, outcomes = run(tmp_path, *steps)
    assert status == 1
    assert outcomes.pop(1).startswith("FAILED to start")
    assert outcomes == [
        "FAILED with status 3",
        "CUT OFF",
        "passed",
        "FAILED with status 1",
        "NOT RUN, as it needs the step 'it'",
    ]


def test_the_deadline_cuts_a_part_off(tmp_path):
    status, outcomes = run(tmp_path, step("sleep 999", seconds=999), step("true"), seconds=0.2)
    assert status == 1
    assert outcomes[0] != "passed"
    assert outcomes[1] == "NOT RUN, as no time was left"


def test_an_orphan_in_a_session_of_its_own_is_ended(tmp_path):
    pid = tmp_path / "pid"
    script = f"setsid sh -c 'echo $$ > {pid}; exec sleep 999' & until [ -s {pid} ]; do :; done"
    assert run(tmp_path, step(script)) == (0, ["passed"])
    assert not psutil.pid_exists(int(pid.read_text()))


def test_a_python_with_no_packages_is_told_what_it_lacks(tmp_path):
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"])
    check = [tmp_path / "bare/bin/python", "-E", "-m", "tests.gpu.check", "--part", "kernels"]
    assert subprocess.call([*check, "--out", tmp_path], cwd=ROOT) == 1
    assert "No module named 'torch'" in (tmp_path / "kernels.log").read_text()
    assert "install: NOT RUN" in (tmp_path / "kernels.txt").read_text()
