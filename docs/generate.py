"""Write docs/reference.md from the commands and settings themselves."""

from pathlib import Path

from typer.main import get_command
from typer.testing import CliRunner

from flobject_scale.cli import app
from flobject_scale.settings import Settings

PAGE = Path(__file__).with_name("reference.md")

HEAD = """# Commands and settings

`make docs` generates this page.

Results go to stdout, and progress to stderr. The exit status is 0 when the work is done, even if some inputs failed.
It is 1 when the work failed, when all of a run's new files failed, or when an export could not write some clips.
It is 2 for a wrong call, and 130 after Ctrl-C. [Exit statuses](cluster.md#exit-statuses) has the rules for scheduled
runs.

## Settings

A setting comes from `--set section.key=value`, else from `--config FILE.toml`, else from what the store remembers, else
from its default. `configs/` has examples. These are the defaults, as `flobject settings` prints them:
"""


def _usages(command: object, words: tuple[str, ...] = ()) -> list[str]:
    if children := getattr(command, "commands", None):
        return [text for name, child in children.items() for text in _usages(child, (*words, name))]
    return [f"### {' '.join(words)}\n\n{_help(*words)}"]


def _help(*words: str) -> str:
    shown = CliRunner().invoke(app, [*words, "--help"], prog_name="flobject", terminal_width=110).output
    return f"```text\n{shown}```\n"


def page() -> str:
    settings = f"```toml\n{Settings().as_toml()}```\n"
    return "\n".join([HEAD, settings, "## Commands\n", _help(), *_usages(get_command(app))])


if __name__ == "__main__":
    PAGE.write_text(page())
