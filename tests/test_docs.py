"""The manual's commands and code run and print what it shows, and it covers what there is."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from kvexport.checkpoints.registry import READERS
from kvexport.cli import main
from tests.support.redis import free_port
from tests.support.services import serving

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))}
SHOWN_DIRECTORY = "/home/you/kvexport"
# A command goes on past a line's end inside quotes or after a backslash. Its output lasts until the next prompt.
STEP = re.compile(r"^\$ ((?:'[^']*'|\\\n|[^'\n])*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
DECIMAL = r"-?\d+\.\d+(?:e-?\d+)?"


def blocks(page, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL))


def words_of(output):
    """Leaves out the spacing, which the manual changes to wrap long lines, and how long a command took."""
    words = re.findall(rf"{DECIMAL}|\w+|\S", re.sub(r"in [\d.]+ s\.", "", output))
    return [float(word) if re.fullmatch(DECIMAL, word) else word for word in words]


def outputs_of(commands, directory):
    """Runs each in a shell, as in a fresh clone. One that ends in & is a server, which stays until the last."""
    (directory / "examples").symlink_to(ROOT / "examples")
    port = free_port()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = {"cwd": directory, "env": {"PATH": path, "KVEXPORT_PORT": str(port)}}
    with ExitStack() as servers:
        for command in commands:
            if command.endswith("&"):
                servers.enter_context(serving(shlex.split(command)[:-1], port, **settings))
                yield ""
                continue
            line = command.replace(":8000", f":{port}")
            result = subprocess.run(line, shell=True, capture_output=True, text=True, **settings)
            output = result.stdout + (result.stderr if result.returncode else "")  # The manual leaves progress out.
            yield output.replace(str(directory), SHOWN_DIRECTORY)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "console")], ids=lambda page: page.name)
def test_commands_print_what_is_shown(tmp_path, page):
    commands, shown = zip(*STEP.findall(blocks(page, "console")), strict=True)
    printed = list(outputs_of(commands, tmp_path))
    for command, ours, theirs in zip(commands, printed, shown, strict=True):
        assert words_of(ours) == pytest.approx(words_of(theirs), abs=1e-6), f"{command} printed:\n{ours}"


@pytest.mark.parametrize(
    "page",
    ["reference/python.md", "guides/exporting.md", "guides/search.md", "guides/raw-ids.md", "guides/streaming.md"],
)
def test_the_python_examples_run(tmp_path, page):
    subprocess.run([sys.executable, "-c", blocks(ROOT / "docs" / page, "python")], cwd=tmp_path, check=True)
    assert (tmp_path / "kvexport-data").is_dir()


def test_the_command_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs" / "write_commands.py"))
    assert PAGES[script["PAGE"]] == script["page"](), "run python docs/write_commands.py"


def test_examples_use_only_flags_that_their_command_has():
    for page in PAGES:
        for name, rest in re.findall(r"\bkvexport (\w+) ([^#\n]*)", blocks(page, "sh").replace("\\\n", "")):
            flags = {flag for option in main.commands[name].params for flag in option.opts}
            assert set(re.findall(r"(?<!\S)--[\w-]+", rest)) <= flags, f"{page.name}: kvexport {name} {rest}"


def test_every_format_is_listed():
    assert [name for name in READERS if f"`{name}`" not in PAGES[ROOT / "docs/reference/formats.md"]] == []


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            path = (page.parent / target).resolve() if target else page
            assert path.exists(), f"{page.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", PAGES.get(path, ""), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
            assert anchor in {"", *anchors}, f"{page.name} links to {target}#{anchor}"


def test_the_readme_lists_every_page():
    pages = [str(page.relative_to(ROOT)) for page in PAGES if page.parent != ROOT]
    assert [page for page in pages if page not in PAGES[ROOT / "README.md"]] == []


def test_the_architecture_names_files_that_exist():
    named = re.findall(r"`([\w.]+/[\w/.]*)`", PAGES[ROOT / "docs/internals/architecture.md"])
    named = [name for name in named if not name.startswith(".tools/")]
    assert [name for name in named if not ((ROOT / name).exists() or (ROOT / "exporter" / name).exists())] == []
