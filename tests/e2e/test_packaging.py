"""An installed package serves a model from outside the checkout: `make test-packaging`."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
SCRIPT = """
import sys
from paceline import LLM, __version__
from paceline.inputs import TokensPrompt
from paceline.logprobs import Logprob
from paceline.outputs import RequestOutput
from paceline.sampling_params import SamplingParams

params = SamplingParams(max_tokens=6, temperature=0)
(result,) = LLM(sys.argv[1], device="cpu").chat([{"role": "user", "content": "Hi"}], params)
assert "torch" not in sys.modules and isinstance(result, RequestOutput) and __version__
print(result.outputs[0].token_ids)
"""


@pytest.mark.parametrize("source", ["wheel", "git", "editable"])
def test_an_installed_package_serves(source, granite, plain, tmp_path):
    def run(*command, cwd=tmp_path):
        return subprocess.check_output(command, cwd=cwd, text=True)

    package, checkout, home = [f"git+{ROOT.as_uri()}"], ROOT, tmp_path / "env"
    if source == "wheel":
        # By way of a source distribution, so that one is checked too.
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        package = list(tmp_path.glob("*.whl"))
    if source == "editable":
        # A copy, as the build writes into it. From `tmp_path` it also shadows the installation.
        ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so")
        home = checkout = shutil.copytree(ROOT, tmp_path / "paceline", ignore=ignored)
        package = ["--editable", checkout]
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *package)
    # The dependencies are borrowed. Path files in a borrowed folder are not run, so the
    # checkout's editable install stays out of sight.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(home) in run(python, "-c", "import paceline.worker.rank as r; print(r.__file__)")
    assert not (packages / "paceline/setup.py").exists()
    flags = ["--model", granite, "--ranks", "2", "--max-tokens", "6"]
    expected = plain.client.generate([{"role": "user", "content": "Hi"}], max_tokens=6)
    assert run("env/bin/paceline", "generate", "Hi", *flags) == expected.choices[0].text + "\n"
    for folder in tmp_path, tmp_path / "env", checkout:
        tokens = run(python, "-c", SCRIPT, granite, cwd=folder)
        assert tokens == f"{list(expected.choices[0].token_ids)}\n"
