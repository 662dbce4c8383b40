"""Each page's `python` and `sh` blocks run in order, in an empty directory. `console` blocks are not run.

A page's Python blocks share one namespace. A block whose first line is `# NAME.py` is saved as that file instead.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").rglob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(
    r"^(?P<fence>```+)(?P<language>\w*)\n(?P<code>.*?)^(?P=fence)$", re.MULTILINE | re.DOTALL
)


def extract_examples(text):
    return [
        (block["language"], block["code"])
        for block in CODE_BLOCK_PATTERN.finditer(text)
        if block["language"] in ("python", "sh")
    ]


def run_examples(text, directory):
    statements = ["import pathlib as _pathlib, subprocess as _subprocess"]
    for language, code in extract_examples(text):
        if language == "sh":
            statements.append(f"_subprocess.run(['bash', '-euo', 'pipefail', '-c', {code!r}], check=True)")
        elif file_match := re.match(r"# (\w+\.py)\n", code):
            statements.append(f"_pathlib.Path({file_match[1]!r}).write_text({code!r}, encoding='utf-8')")
        else:
            statements.append(f"exec({code!r})")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [sys.executable, "-c", "\n".join(statements)]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_examples(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_documented_examples_run_without_error(page, tmp_path):
    process = run_examples(page.read_text("utf-8"), tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize(
    ("last_block", "should_pass"),
    [
        ("```python\nassert x == 1\n```", True),
        ("```python\nassert x == 2\n```", False),
        ("```sh\nfalse\ntrue\n```", False),
    ],
)
def test_run_examples_detects_a_failing_block(tmp_path, last_block, should_pass):
    page = "```python\n# a.py\nx = 1\n```\n```python\nfrom a import x\n```\n```console\nfalse\n```\n" + last_block
    assert (run_examples(page, tmp_path).returncode == 0) == should_pass


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve_to_existing_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", CODE_BLOCK_PATTERN.sub("", page.read_text("utf-8")))
    assert [link for link in links if not (page.parent / link).exists()] == []
