"""A batch command line, made fit to run on another machine."""

import csv
import os
import tempfile
from collections.abc import Iterator, Sequence
from decimal import Decimal
from importlib import metadata
from pathlib import Path
from typing import Any

from flobject_scale.cli.options import assignments
from flobject_scale.columns.reference import METAVAR, Reference
from flobject_scale.errors import UsageError
from flobject_scale.files.naming import exclusion
from flobject_scale.files.room import writing_in
from flobject_scale.files.storage import Info, absolute, storage_for
from flobject_scale.files.whole_files import CLASS_NAMES, LIST, Limit, read_whole
from flobject_scale.ingest.listing.csv_list import read_list
from flobject_scale.job import NEEDS
from flobject_scale.labels.formats.records import is_unicode
from flobject_scale.monitoring import check_pushgateway
from flobject_scale.names import MOVABLE
from flobject_scale.settings import FUNCTIONS, Access, Choices, choices_from

# A job runs in a scratch folder, so paths become absolute. A parameter holds paths if its help calls them one of these.
_PATH_METAVARS = {"STORE", "SOURCE", "PATH", "DIR", "FILE", "FILE.CSV", "IMAGE", "LIST", "ANNOTATIONS"}
_QUERY_PICTURE = Limit("a picture that goes with a job", 50, "put it where the cluster can read it, or make it smaller")
_CODE = Limit("a file of code that goes with a job", 10, "install it on the cluster, and write MODULE:NAME")
_SMALL_FILES = {"classes": CLASS_NAMES, "only": LIST, "text_list": LIST, "synonyms": CLASS_NAMES}


def batch_commands(group: Any) -> dict[tuple[str, ...], Any]:
    """Return the commands of a Click group that take a store and workers, by words such as ("export", "clips")."""
    commands: dict[tuple[str, ...], Any] = {}
    for name, command in group.commands.items():
        if hasattr(command, "commands"):  # a nested group
            for inner_names, inner_command in batch_commands(command).items():
                commands[(name, *inner_names)] = inner_command
        elif {"store", "address"} <= {parameter.name for parameter in command.params}:
            commands[(name,)] = command
    return commands


@writing_in()
def packed(command: Any, words: Sequence[str], folder: Path) -> list[str]:
    """Rewrite a Click command's line so that it runs on another machine. The first of the words is the command's name.

    Paths become absolute, and a settings file becomes `--set` options. Small local files and the package's
    requirements are put in `folder`, which is sent with the job.
    """
    name, *arguments = words
    parsed = command.make_context(f"flobject {name}", arguments).params
    if parsed.pop("address"):
        raise UsageError("a job runs on the cluster that it is submitted to; give --address before the `--` only")

    if parsed.get("metrics_push"):
        check_pushgateway(parsed["metrics_push"])

    choices = choices_from(parsed.pop("config"), assignments(parsed["sets"]))
    functions = choices.pop(FUNCTIONS, ())
    if "columns" in parsed:  # the setting's functions become --column options, whose files are sent along
        parsed["columns"] = [*functions, *(parsed["columns"] or ())]
    parsed["sets"] = list(_setting_assignments(choices))

    requirements = [
        requirement for requirement in metadata.requires("flobject-scale") or () if "extra ==" not in requirement
    ]
    (folder / NEEDS).write_text("\n".join(requirements))

    if "exclude" in parsed:  # only the commands that take in new sources have this option
        parsed["sources"], parsed["exclude"] = _sources_for_job(
            parsed["sources"] or (), parsed["exclude"] or (), folder
        )
    return [_sendable(word) for word in (name, *_command_line(command, parsed, folder))]


def _command_line(command: Any, parsed: dict[str, Any], folder: Path) -> list[str]:
    """Turn a command's parsed parameters back into words: the options, `--`, and the arguments."""
    options = []
    arguments = []
    for parameter in command.params:
        value = parsed.get(parameter.name)
        if value is True:
            options.append(parameter.opts[0])
        elif value is False:
            options += parameter.secondary_opts[:1]  # such as --no-curves, if the switch has that form
        elif value is not None:
            # `_sources_for_job` has already rewritten the sources of a command that takes in new ones.
            is_resolved = parameter.name == "sources" and "exclude" in parsed
            items = value if isinstance(value, list | tuple) else [value]
            for item in items:
                text = item if is_resolved else _value_for_job(parameter, item, folder)
                if parameter.param_type_name == "argument":
                    arguments.append(text)
                else:
                    options += _option_words(parameter.opts[0], text)
    return [*options, "--", *arguments]


def _setting_assignments(choices: Choices) -> Iterator[str]:
    """Yield each setting as a value for `--set`, with a model's folder made absolute."""
    for name, value in choices.items():
        if name.endswith("endpoint_url") and ("@" in value or "?" in value):
            raise UsageError(f"{name} holds a secret, which anyone who lists jobs would see; give the nodes the keys")
        is_model_folder = name in MOVABLE and os.path.isdir(value)
        yield f"{name}={absolute(value) if is_model_folder else value}"


def _option_words(flag: str, text: str) -> list[str]:
    """Return an option's words. A long one is joined to its value, which may start with a dash."""
    return [f"{flag}={text}"] if flag.startswith("--") else [flag, text]


def _value_for_job(parameter: Any, value: Any, folder: Path) -> str:
    """Return a parameter's value as text for the job. A path becomes absolute, or its small local file is copied."""
    if isinstance(value, float):
        return f"{Decimal(repr(value)):f}"  # 0.00001 and not 1e-05, which an option for a time would refuse
    text = str(value)
    if parameter.metavar == METAVAR:
        return _function_for_job(text, folder)
    # A parameter's placeholder in the help, such as "[SOURCE...]" or "DIR", tells whether it holds paths.
    metavar = (parameter.metavar or parameter.name).upper().strip("[].")
    if metavar not in _PATH_METAVARS:
        return text
    size_limit = _QUERY_PICTURE if metavar == "IMAGE" else _SMALL_FILES.get(parameter.name)
    # Only the kinds of file that have a size limit are sent along. The cluster must reach all others itself.
    if not (size_limit and os.path.isfile(absolute(text))):
        return absolute(text)
    name = os.path.basename(text) if metavar == "IMAGE" else f"{parameter.name}.txt"
    return _copy_into_job(text, size_limit, folder, parameter.name, name)


def _function_for_job(text: str, folder: Path) -> str:
    """Copy the file of FILE.py:NAME into the job's folder, without running it. A module must be on the cluster."""
    if ":" not in text:  # a column to drop
        return text
    reference = Reference.parse(text)
    if not reference.is_file:
        return text
    path = os.path.abspath(os.path.expanduser(reference.location))
    if os.path.isfile(path):
        path = _copy_into_job(path, _CODE, folder, "column", os.path.basename(path))
    return str(Reference(path, reference.name))


def _copy_into_job(path: str, limit: Limit, folder: Path, prefix: str, name: str) -> str:
    """Copy a file into a new folder below the job's, and return the copy's path from there."""
    copy = Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=folder), name)
    copy.write_bytes(read_whole(_file_info(path), limit, Access()))
    return str(copy.relative_to(folder))


def _file_info(path: str) -> Info:
    return storage_for(absolute(path), Access()).stat(absolute(path))


def _sendable(text: str) -> str:
    """Return a word unchanged, or refuse it if it is not UTF-8."""
    if not is_unicode(text):
        raise UsageError(f"{text} is not UTF-8, and so cannot go into a job; rename it")
    return text


def _sources_for_job(sources: Sequence[str], exclude: Sequence[str], folder: Path) -> tuple[list[str], list[str]]:
    """Return a job's sources and exclusions, with absolute paths.

    A local CSV list is copied into the job's folder with its paths resolved and its exclusions applied, because they
    start from a folder that stays behind.
    """
    uris = [absolute(source) for source in sources]
    list_copies = {uri: f"list-{number}.csv" for number, uri in enumerate(uris) if _is_local_list(uri)}
    if not list_copies:
        # A pattern with a slash may be a path from this folder, and so is also sent in its absolute form.
        as_paths = [absolute(pattern) for pattern in exclude if "/" in pattern.rstrip("/")]
        return uris, list(dict.fromkeys([*exclude, *as_paths]))

    has_other_sources = len(list_copies) < len(set(uris))
    if exclude and has_other_sources:
        raise UsageError("a job cannot apply --exclude to both a local list and other sources; submit them apart")
    for uri, name in list_copies.items():
        _copy_list(uri, exclude, folder / name)
    return [list_copies.get(uri, uri) for uri in uris], []


def _is_local_list(uri: str) -> bool:
    return uri.lower().endswith((".csv", ".tsv")) and os.path.isfile(uri)


def _copy_list(uri: str, exclude: Sequence[str], copy: Path) -> None:
    """Write a copy of a CSV list of sources, with absolute paths and without the excluded rows."""
    rows = read_list(_file_info(uri), Access())
    has_pairs = any("next_image" in row.cells for row in rows)
    is_excluded = exclusion(exclude, os.path.dirname(uri))
    with copy.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file)
        # A list without pairs gets an empty second column, which readers ignore.
        writer.writerow(["path", "next_image" if has_pairs else "note"])
        for row in rows:
            if not is_excluded(row.path):
                writer.writerow([_sendable(row.path), _sendable(row.partner)])
