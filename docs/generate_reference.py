"""Update the generated tables of settings.md and cli.md: ``python -m docs.generate_reference``."""

import re
from argparse import SUPPRESS, Action, ArgumentParser
from collections.abc import Iterable, Mapping
from configparser import ConfigParser
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from amgcn.cli import main
from amgcn.methods import METHODS
from amgcn.methods.base import Method
from amgcn.methods.registry import get_method_class
from amgcn.settings.source import DataSource

DOCS_DIRECTORY = Path(__file__).resolve().parent
CONFIG_DIRECTORY = DOCS_DIRECTORY.parent / "config"
COMMANDS = "train", "predict", "explain", "compare", "tune", "reproduce"
MODELS = sorted(METHODS, key=lambda name: name != "amgcn")
GENERATED_BLOCK = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.DOTALL)


def format_section(heading: str, header: list[str], rows: Iterable[list[str]]) -> str:
    """Return `heading` followed by a Markdown table."""
    lines = [f"{heading}\n"]
    for row in [header, ["---"] * len(header), *rows]:
        cells = (cell.replace("|", r"\|") for cell in row)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n\n"


def format_value(value: object) -> str:
    """Return `value` as it is written in an ini file."""
    if value in (None, ()):
        return ""
    return f"{value:g}" if isinstance(value, float) else str(value)


def format_key(name: str, key: Any) -> list[str]:
    """Return the name, default and description of an ini key as table cells."""
    description = key.description
    if hasattr(key, "alternatives"):
        choices = ", ".join(f"`{choice}`" for choice in (key.default, *key.alternatives) if choice)
        description = f"{choices}: {description}" if description else choices
    return [f"`{name}`", format_value(key.default), description]


def get_model_keys(model: str) -> dict[str, Any]:
    """Return the ini keys that the registered `model` reads."""
    return get_method_class(model).get_keys()


def read_ini(name: str) -> dict[str, str]:
    """Return the [Model_Setup] section of config/`name`, or no values if the file is absent."""
    parser = ConfigParser()
    parser.read(CONFIG_DIRECTORY / name, encoding="utf-8")
    return dict(parser["Model_Setup"]) if parser.has_section("Model_Setup") else {}


def format_overrides(values: Mapping[str, object]) -> str:
    """Return `values` as a comma-separated list of assignments."""
    return ", ".join(f"`{name} = {format_value(value)}`" for name, value in values.items())


def list_ini_defaults() -> list[list[str]]:
    """Return table rows: own-data.ini, then each model's differences from it."""
    common_values = read_ini("own-data.ini")
    rows = [["every model that reads the key", format_overrides(common_values)]]
    for model in MODELS:
        model_values = read_ini(f"{model}/default.ini")
        overrides = {}
        for name, key in get_model_keys(model).items():
            if name not in model_values:
                continue
            inherited = key.parse(common_values[name]) if name in common_values else key.default
            value = key.parse(model_values[name])
            if value != inherited:
                overrides[name] = value
        if overrides:
            rows.append([model, format_overrides(overrides)])
    return rows


def render_settings() -> str:
    """Return the tables of ini keys."""
    shared_keys = {
        name: key for name, key in Method.get_keys().items() if name not in Method.options
    }
    models_by_key: dict[tuple[str, Any], list[str]] = {}
    for model in MODELS:
        for name, key in get_model_keys(model).items():
            if key is not shared_keys.get(name):
                models_by_key.setdefault((name, key), []).append(model)

    header = ["Key", "Default", "Description"]
    shared_rows = [format_key(name, key) for name, key in shared_keys.items()]
    model_rows = [
        [*format_key(name, key), ", ".join(models)] for (name, key), models in models_by_key.items()
    ]
    data_rows = [format_key(name, key) for name, key in DataSource.get_keys().items()]
    return (
        format_section("## Shared keys", header, shared_rows)
        + format_section("## Model keys", [*header, "Models"], model_rows)
        + format_section("## Defaults on your data", ["Model", "Overrides"], list_ini_defaults())
        + format_section("## Data keys", header, data_rows)
    )


def get_parser(command: str) -> ArgumentParser:
    """Return the parser that prints the help of `command`."""
    arguments = [] if command == "train" else [command]
    with (
        patch.object(ArgumentParser, "print_help", autospec=True) as print_help,
        suppress(SystemExit),
    ):
        main([*arguments, "--help"])
    return print_help.call_args.args[0]


def format_option(action: Action) -> list[str]:
    """Return the syntax and description of a command-line argument as table cells."""
    value = action.metavar or action.dest.upper()
    if action.choices:
        value = "|".join(map(str, action.choices))
    if action.nargs == 0:
        value = ""
    elif action.nargs == "+":
        value = f"{value} ..."
    elif action.nargs == "?":
        value = f"[{value}]"
    syntax = f"{', '.join(action.option_strings)} {value}".strip()
    description = (action.help or "") % vars(action)
    if action.required:
        description = f"{description} (required)".strip()
    return [f"`{syntax}`", description]


def render_commands() -> str:
    """Return each command's options. Those that several commands share are listed once."""
    parsers = {command: get_parser(command) for command in COMMANDS}
    commands_by_option: dict[tuple[str, ...], list[str]] = {}
    for command, parser in parsers.items():
        for action in parser._actions:  # argparse has no public accessor
            if action.help != SUPPRESS:
                commands_by_option.setdefault(tuple(format_option(action)), []).append(command)

    rows_by_commands: dict[tuple[str, ...], list[list[str]]] = {}
    for option, commands in commands_by_option.items():
        rows_by_commands.setdefault(tuple(commands), []).append(list(option))

    header = ["Argument", "Description"]
    sections = []
    for command, parser in parsers.items():
        description = " ".join((parser.description or "").split())
        heading = f"## {command}\n\n{description} See also the [shared options](#shared-options)."
        sections.append(format_section(heading, header, rows_by_commands.pop((command,), [])))
    sections.append("## Shared options\n\n")
    for group in sorted(rows_by_commands, key=len, reverse=True):
        title = "All commands" if group == COMMANDS else ", ".join(group)
        sections.append(format_section(f"### {title}", header, rows_by_commands[group]))
    return "".join(sections)


RENDERERS = {"settings.md": render_settings, "cli.md": render_commands}


def render_page(name: str) -> str:
    """Return the text of docs/`name` with its generated block up to date."""
    text = (DOCS_DIRECTORY / name).read_text("utf-8")
    return GENERATED_BLOCK.sub(lambda _: RENDERERS[name](), text)


if __name__ == "__main__":
    for page in RENDERERS:
        (DOCS_DIRECTORY / page).write_text(render_page(page), "utf-8")
