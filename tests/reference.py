"""Writes each command's help into docs/reference.md. A test fails when the page has drifted from it."""

import click
from support import ROOT

from nightmill.cli.main import nightmill

REFERENCE = ROOT / "docs/reference.md"
MARKER = "<!-- The rest of this page is written by `make docs`. -->\n"


def sections(command, name, parent=None):
    context = click.Context(command, parent, name, terminal_width=100, max_content_width=100)
    yield f"\n### {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"
    for child in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from sections(command.get_command(context, child), child, context)


def with_current_help(page):
    return page.partition(MARKER)[0] + MARKER + "".join(sections(nightmill, "nightmill"))


if __name__ == "__main__":
    REFERENCE.write_text(with_current_help(REFERENCE.read_text()))
