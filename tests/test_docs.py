"""Run the Python in the README and the manual: each page's blocks in order, in an empty folder."""

import re
from pathlib import Path

import pytest

import hdmv
from hdmv.cli.main import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = {page: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S) for page in PAGES}


@pytest.mark.parametrize("page", [page for page in PAGES if CODE[page]], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {"__name__": "__main__"}
    for block in CODE[page]:
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?://|#)([^)#\s]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_api_reference_lists_every_public_name():
    modules = [hdmv, hdmv.multivariate, hdmv.covariance, hdmv.scores, hdmv.plots]
    public = [getattr(module, name) for module in modules for name in module.__all__]
    listed = re.findall(r"^::: (.*)", (ROOT / "docs/api.md").read_text(), re.M)
    assert {f"{each.__module__}.{each.__name__}" for each in public} == set(listed)


def test_ci_runs_the_test_command_of_the_readme():
    (command,) = re.findall(r"^.*bin/pytest.*", (ROOT / "README.md").read_text(), re.M)
    assert command in (ROOT / ".ci/run").read_text()


def test_the_commands_of_the_readme_run_after_its_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme = ROOT / "README.md"
    exec(CODE[readme][0], {})
    commands = re.findall(r"^hdmv (.*?) +#", readme.read_text(), re.M)
    assert commands
    for command in commands:
        main(command.split())  # A failure raises SystemExit.
