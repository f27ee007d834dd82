"""A wheel and a git install both run the demo, offline, and the README's examples, outside the checkout."""

import re
import shlex
import shutil
import sys

import pytest

from tests.processes import TESTS_DIRECTORY, assert_succeeded, posix_only, run_process

pytestmark = [pytest.mark.slow, posix_only]
ROOT = TESTS_DIRECTORY.parent

DEMO = """
import sys

def block_network(event, _):
    assert event not in ("socket.connect", "socket.getaddrinfo"), event

sys.addaudithook(block_network)
import rnnhub.demo

assert rnnhub.__file__.startswith(sys.argv[1]), rnnhub.__file__
rnnhub.demo.main()
"""


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_installed_package_runs_demo_and_readme(tmp_path, source):
    if source == "wheel":
        assert_succeeded(
            run_process(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
        )  # builds the wheel from an sdist
        (requirement,) = tmp_path.glob("*.whl")
    elif shutil.which("git") and (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs git and a checkout")
    site = tmp_path / "site"
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    assert_succeeded(run_process(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement))

    demo = assert_succeeded(run_process(sys.executable, "-c", DEMO, site, cwd=tmp_path, PYTHONPATH=site)).stdout
    assert "Angela Merkel [PER" in demo
    assert "A warm, funny and moving film.\n    -> positive" in demo
    assert (
        "ner-en"
        in assert_succeeded(run_process(site / "bin" / "rnnhub", "recipes", cwd=tmp_path, PYTHONPATH=site)).stdout
    )

    readme = (ROOT / "README.md").read_text("utf-8")
    commands = [(sys.executable, "-c", code) for code in re.findall("```python\n(.*?)```", readme, re.DOTALL)]
    commands += [(site / "bin" / "rnnhub", *shlex.split(line)) for line in re.findall("^rnnhub (.*)", readme, re.M)]
    output = "".join(
        assert_succeeded(run_process(*command, cwd=tmp_path, PYTHONPATH=site)).stdout for command in commands
    )
    for expected in ("'word': 'Angela Merkel'", "'label': 'positive'", "He doesn't like cats.", "billing"):
        assert expected in output
