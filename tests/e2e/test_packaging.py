"""An installed package serves a model from outside the checkout: `make test-packaging`."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_serves(source, granite, plain, tmp_path):
    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        # By way of a source distribution, so that one is checked too.
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package)
    # The dependencies are borrowed. Path files in a borrowed folder are not run, so the
    # checkout's editable install stays out of sight.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages) in run(python, "-c", "import paceline.worker.rank as r; print(r.__file__)")
    flags = ["--model", granite, "--ranks", "2", "--max-tokens", "6"]
    expected = plain.client.generate([{"role": "user", "content": "Hi"}], max_tokens=6)
    assert run("env/bin/paceline", "generate", "Hi", *flags) == expected.choices[0].text + "\n"
