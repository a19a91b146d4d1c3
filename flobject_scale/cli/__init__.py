"""The `flobject` command. Results go to stdout, and progress and errors to stderr."""

import atexit
import errno
import gc
import sys
import textwrap
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from flobject_scale import logs
from flobject_scale.errors import FlobjectError
from flobject_scale.files.limits import refuse_hopeless_limits, tight_limits
from flobject_scale.files.room import is_full_disk
from flobject_scale.progress import printable

_REASON_LENGTH = 200
_FULL_COLLECTION_THRESHOLD = 100  # at Python's 10, it searches all libraries for garbage several times as they load

# The commands of each module. Declaring all of them takes a tenth of a second, so a command loads only its own.
COMMANDS_BY_MODULE = {
    "batch": "run extract train index vocabulary compute compact",
    "demo": "demo",
    "search": "search",
    "shots": "shots",
    "copies": "match duplicates",
    "upkeep": "status report serve verify remove relocate settings",
    "analyze": "analyze",
    "objects": "discover groups",
    "events": "events",
    "tracks": "track tracks",
    "align": "align",
    "motion": "motion",
    "labels": "import-labels annotate labels parse detect",
    "cluster": "plan submit",
    "export": "export",
    "evaluate": "evaluate",
}

HELP_SECTIONS = {
    "Start": "demo plan run status serve",
    "Find": "search match duplicates shots export",
    "Objects and motion": "events track tracks analyze discover groups motion align",
    "With labels": "import-labels annotate labels detect parse",
    "Single stages": "extract index train vocabulary compute",
    "Upkeep": "remove relocate compact verify report",
    "Clusters, settings and measures": "submit settings evaluate",
}


class _GroupedHelp(TyperGroup):
    """Lists the commands in `--help` under the headings of `HELP_SECTIONS`."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for heading, names in HELP_SECTIONS.items():
            rows = [(name.ljust(width), self.commands[name].get_short_help_str(200)) for name in names.split()]
            with formatter.section(heading):
                formatter.write_dl(rows)


def app_for(arguments: Sequence[str]) -> typer.Typer:
    """Return a command line that can run these arguments. It has every command, unless they start with one's name."""
    command = arguments[0] if arguments else ""
    modules = [module for module, commands in COMMANDS_BY_MODULE.items() if command in commands.split()]
    needs_all = not modules or command == "submit"  # which checks the command that it is given
    return _app_of(COMMANDS_BY_MODULE if needs_all else modules)


def _app_of(modules: Iterable[str]) -> typer.Typer:
    """Import some modules of commands, and return the command line that has them."""
    app = typer.Typer(
        cls=_GroupedHelp,
        help="Search, cut and deduplicate more video than you can watch, "
        "and learn from its motion what objects look like.",
        callback=_options_of_all_commands,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for module in modules:
        app.add_typer(import_module(f"{__name__}.{module}").app)
    return app


def __getattr__(name: str) -> typer.Typer:
    """Give `app`, the command line with every command, which is made only when it is asked for."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _app_of(COMMANDS_BY_MODULE)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib import metadata

        print(f"flobject {metadata.version('flobject-scale')}")
        raise typer.Exit


def _set_log_format(log_format: str) -> None:
    if log_format == "json":
        logs.switch_to_json()


def _options_of_all_commands(
    log_format: Annotated[
        Literal["text", "json"],
        typer.Option(envvar="FLOBJECT_LOG_FORMAT", callback=_set_log_format, help="Of all that goes to stderr."),
    ] = "text",
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version, and exit.")
    ] = False,
) -> None:
    """Declare the options that come before a command's name. Their callbacks act as soon as they are parsed."""


def main() -> None:
    """Run the command line. An expected failure is one line on stderr, and not a traceback."""
    atexit.register(gc.freeze)  # or Python searches all libraries for garbage as it exits, for a fifth of a second
    gc.set_threshold(*gc.get_threshold()[:2], _FULL_COLLECTION_THRESHOLD)
    try:
        refuse_hopeless_limits()
        app_for(sys.argv[1:])(prog_name="flobject")
    except FlobjectError as error:
        logs.write(f"error: {printable(str(error))}")
        sys.exit(error.exit_code)
    except Exception as error:
        message = _explanation(error)
        if not message:
            raise
        logs.write(f"error: {printable(message)}")
        sys.exit(1)


def _explanation(error: Exception) -> str:
    """Return one line about a failure that the machine caused, or nothing for a fault of this program.

    Under a tight limit on memory, almost any exception is put down to that limit.
    """
    limits = "".join(f"{limit}; " for limit in tight_limits())
    if isinstance(error, MemoryError):
        return f"out of memory; {limits}allow this command more, or give it a smaller input"
    if is_full_disk(error):
        return f"{error}; free some space"
    if limits and getattr(error, "errno", None) in (None, errno.ENOMEM, errno.EAGAIN):
        # Each library has its own way to say that it could not be loaded, start a thread or allocate.
        reason = textwrap.shorten(f"{type(error).__name__}: {error}", _REASON_LENGTH)
        return f"probably out of memory; {limits}allow this command more ({reason})"
    return str(error) if isinstance(error, OSError) else ""
