"""The manual's programs and commands run, its links lead somewhere, and the reference builds."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from public_api import MODULES, members

from jax_mx import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_programs_and_commands_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": "__main__"})
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("jax-mx "):
            assert cli.main(shlex.split(line, comments=True)[1:]) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*?\]\(docs/(\w+\.md)\)", prose(PAGES[0]), re.MULTILINE))
    assert listed == {page.name for page in PAGES[1:]}


def test_the_api_reference_builds_with_every_public_name(tmp_path):
    command = [sys.executable, ROOT / "docs" / "reference.py", tmp_path]
    subprocess.run(command, check=True)
    for module in MODULES:
        html = (tmp_path / f"{module.replace('.', '/')}.html").read_text("utf-8")
        for name, value in members(module):
            assert f'<section id="{name}">' in html, f"{module}.{name}"
            assert not callable(value) or value.__doc__, f"{module}.{name} has no docstring"
