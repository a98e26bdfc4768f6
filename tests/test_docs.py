"""The manual: its examples run, its links resolve, and its references match the code."""

import json
import re
import shlex
from pathlib import Path

import pytest

import amgcn
from amgcn.methods import METHODS
from docs.generate_reference import COMMANDS, get_parser, render_page

pytestmark = pytest.mark.usefixtures("no_report")

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "data/README.md", *sorted(ROOT.glob("docs/*.md"))]
STORED_DIRECTORY = ROOT / "tests/stored/format-2"


def read_page(page: str | Path) -> str:
    return (ROOT / page).read_text("utf-8")


def extract_code(page: str | Path, language: str) -> str:
    """Return the concatenated code blocks of `page` in `language`."""
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", read_page(page), re.DOTALL))


def extract_commands(page: str | Path) -> list[list[str]]:
    """Return the arguments of each line of `page` that starts with `python main.py`."""
    script = extract_code(page, "sh").replace("\\\n", " ")
    lines = re.findall(r"^python main\.py(.*)", script, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def run_python_examples(page: str) -> None:
    code = extract_code(page, "python")
    assert code
    exec(code, {})


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/explanations.md"])
def test_python_examples_run(page: str, cli) -> None:
    run_python_examples(page)


@pytest.mark.parametrize("page", ["docs/changing-the-model.md", "docs/tasks.md"])
def test_commands_and_their_examples_run(page: str, cli) -> None:
    Path("my_models.py").write_text(extract_code(page, "python"), "utf-8")
    commands = extract_commands(page)
    assert commands
    for arguments in commands:
        if arguments[0] != "predict":
            arguments += ["--set", "epochs=20"]
        if arguments[0] == "compare":
            arguments += ["--jobs=1"]
        result = cli(*arguments)
        assert result.status == 0, result.err
        assert "no better" not in result.out
    run_python_examples(page)


def test_guide_to_time_runs(cli) -> None:
    run_python_examples("docs/time.md")
    training, backtest, scoring = (cli(*command) for command in extract_commands("docs/time.md"))
    assert "by time" in training.err
    assert backtest.out.count(" to 2025-") == 3
    assert "are new" in scoring.err


def test_documented_commands_parse() -> None:
    for page in PAGES:
        for arguments in extract_commands(page):
            command = arguments.pop(0) if arguments and arguments[0] in COMMANDS else "train"
            get_parser(command).parse_args(arguments)


def test_links_resolve_to_files() -> None:
    """The site's build also checks anchors."""
    broken_links = [
        (page.name, link)
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)#]+)", read_page(page))
        if not (page.parent / link).exists()
    ]
    assert broken_links == []


@pytest.mark.parametrize(
    ("page", "expected_row"),
    [("settings.md", "| `theta` | 0.001 |"), ("cli.md", "| `--folds K` |")],
)
def test_generated_pages_are_current(page: str, expected_row: str) -> None:
    text = read_page(f"docs/{page}")
    assert text == render_page(page), "run `python -m docs.generate_reference`"
    assert expected_row in text


def test_every_export_and_model_is_listed() -> None:
    assert [name for name in amgcn.__all__ if f"`{name}`" not in read_page("docs/api.md")] == []
    assert [name for name in METHODS if f"`{name}`" not in read_page("docs/models.md")] == []


def test_the_schemas_list_every_key(cli) -> None:
    documents = [
        json.loads((STORED_DIRECTORY / "run.json").read_text("utf-8")),
        cli("--set", "epochs=2", "--json").json,
        cli("--model", "boosting", "--set", "rounds=2", "--json").json,
    ]
    records = [
        json.loads(line)
        for path in STORED_DIRECTORY.glob("*/records/*.jsonl")
        for line in path.read_text("utf-8").splitlines()
    ]
    objects = [*documents, *(document["runs"][0] for document in documents), *records]
    keys = {key for json_object in objects for key in json_object}
    metric_affixes = r"^validation_|_std$"
    documented_keys = set(re.findall(r"`(\w+)`", read_page("docs/outputs.md")))
    assert {re.sub(metric_affixes, "", key) for key in keys} - documented_keys == set()


def test_the_citation_file_has_the_package_version() -> None:
    assert f"\nversion: {amgcn.__version__}\n" in read_page("CITATION.cff")
