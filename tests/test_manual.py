"""Runs every code block of the README and docs/. docs/architecture.md gives the conventions."""

import importlib.util
import json
import re
import shlex
from contextlib import ExitStack
from importlib.resources import files

import jsonschema
import pytest
import warm
from dask_servers import on_a_free_port, running_dask
from manual import PAGES, ROOT, Block, anchors, inline_code, links, sections
from shown_output import shows_data, shows_text

from auditor.cli.commands import cli

SECTIONS = {name: blocks for page in PAGES for name, blocks in sections(page).items()}
SCHEMA = json.loads(files("auditor.report").joinpath("schema.json").read_text(encoding="utf-8"))
PROGRAMS = {"dpaudit": ["-m", "auditor"], "python": []}
# Of pytest-xdist, of click, and of the measurements.
OTHER_OPTIONS = {"--dist", "--help", "--quick"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def run_section(blocks, folder):
    printed, commands = None, "".join(block.text for block in blocks if block.kind == "sh")
    if any("import torch" in block.text for block in blocks) and not importlib.util.find_spec(
        "opacus"
    ):
        pytest.skip("it needs the training extra")
    for kind, file_name, text in blocks:
        if file_name and kind in ("python", "csv", "toml"):
            assert kind != "python" or file_name in commands, f"no command runs {file_name}"
            (folder / file_name).write_text(text, encoding="utf-8")
        elif kind == "python":
            (folder / "example.py").write_text(text, encoding="utf-8")
            printed = run_line("python example.py", folder)
        elif kind == "sh":
            with ExitStack() as servers:
                for line in on_a_free_port(text).splitlines():
                    if line.startswith("dask ") and line.endswith(" &"):
                        servers.enter_context(running_dask(line, folder))
                    else:
                        printed = run_line(line, folder)
        elif kind == "text":
            assert shows_text(text, printed), f"the real output is:\n{printed}"
        elif kind == "json":
            jsonschema.validate(json.loads(printed), SCHEMA)
            assert shows_data(json.loads(text), json.loads(printed)), printed
        else:
            pytest.fail(f"no way to run a block of kind {kind!r}")


def run_line(line, folder):
    if "pip install" in line:
        assert line in (ROOT / ".ci" / "run").read_text(encoding="utf-8").splitlines()
        return None
    program, *arguments = shlex.split(line, comments=True)
    assert program in PROGRAMS, f"no way to run {program}"
    if line.startswith("python -m auditor.audits."):
        arguments.append("--quick")
    if "auditor.audits.libraries" in line and not importlib.util.find_spec("opendp"):
        pytest.skip("it needs the libraries extra")
    if "auditor.audits.shipped.size" in line and not importlib.util.find_spec("opacus"):
        pytest.skip("it needs the training extra")
    if "auditor.audits.scores" in line and not importlib.util.find_spec("jax_privacy"):
        pytest.skip("it needs the training extra")
    done = warm.python(*PROGRAMS[program], *arguments, cwd=folder)
    status = re.search(r"# exits (\d+)$", line)
    assert done.returncode == (int(status[1]) if status else 0), done.stdout + done.stderr
    assert re.fullmatch(r"(note: after .*\n)*(Wrote \S+\n)?", done.stderr), done.stderr
    return done.stdout


@pytest.mark.parametrize("name", SECTIONS)
def test_the_section_runs_as_shown(name, tmp_path):
    run_section(SECTIONS[name], tmp_path)


@pytest.mark.parametrize(
    ("blocks", "complaint"),
    [
        ([("bash", "", "true")], "no way to run a block"),
        ([("sh", "", "ls")], "no way to run ls"),
        ([("sh", "", "pip install pandas")], "pandas"),
        ([("sh", "", "dpaudit --version  # exits 1")], "0 == 1"),
        ([("python", "unused.py", "1 / 0")], "no command runs"),
        ([("python", "", "import warnings; warnings.warn('old')")], "UserWarning: old"),
        ([("python", "", "print('ε ≥ 1.9')"), ("text", "", "ε ≥ 2.0")], "the real output"),
        ([("python", "", "print('a\\nb')"), ("text", "", "...\na")], "the real output"),
    ],
)
def test_a_wrong_or_unknown_block_fails(blocks, complaint, tmp_path):
    with pytest.raises((AssertionError, pytest.fail.Exception), match=complaint):
        run_section([Block(*block) for block in blocks], tmp_path)


@each_page
def test_inline_code_holds_only_real_options_and_no_whole_command(page):
    options = {o for command in cli.commands.values() for p in command.params for o in p.opts}
    for code in inline_code(page):
        first, *rest = code.split()
        if first in ("dpaudit", "python", "python3", "pip", "pytest", "dask") and rest:
            assert code in {f"dpaudit {name}" for name in cli.commands}, "put it in a block"
        elif first.startswith("--"):
            assert first in options | OTHER_OPTIONS


@each_page
def test_links_lead_somewhere(page):
    for link in links(page):
        if not link.startswith("https://"):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_page_on_soundness_lists_every_file_of_the_trusted_packages():
    page = ROOT / "docs" / "soundness.md"
    listed = {(page.parent / link).resolve() for link in links(page)}
    for package in ("core", "program", "stats"):
        assert {*(ROOT / "auditor" / package).resolve().glob("[a-z]*.py")} <= listed


def test_the_source_names_only_pages_that_exist():
    sources = (
        path for top in ("auditor", "audits", "models") for path in (ROOT / top).rglob("*.py")
    )
    text = "".join(path.read_text(encoding="utf-8") for path in sources)
    assert {ROOT / name for name in re.findall(r"docs/[\w-]+\.md", text)} <= set(PAGES)
