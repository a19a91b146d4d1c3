"""A batch command line, made fit to run on another machine."""

import csv
import os
import shutil
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from flobject_scale.cli.options import assignments
from flobject_scale.errors import UsageError
from flobject_scale.job import NEEDS
from flobject_scale.names import MOVABLE
from flobject_scale.settings import choices_from
from flobject_scale.stages.csv_list import read_rows
from flobject_scale.store.storage import S3_SCHEME, absolute

_PLACES = ("store", "sources", "images", "annotations")  # a job runs in a scratch folder, so these become absolute
_SMALL_FILES = ("classes", "only", "synonyms")


def packed(command: Any, words: Sequence[str], folder: Path) -> list[str]:
    """The arguments for the job. Local settings, lists and requirements are put in `folder`, which goes with it."""
    given = command.make_context(f"flobject {words[0]}", list(words[1:])).params
    if given.pop("address"):
        raise UsageError("a job runs on the cluster that it is submitted to; give --address before the `--` only")
    given["sets"] = list(_settings(given.pop("config"), given["sets"]))
    needs = [each for each in metadata.requires("flobject-scale") or () if "extra ==" not in each]
    (folder / NEEDS).write_text("\n".join(needs))

    options, arguments = [], []
    for parameter in command.params:
        value = given.get(parameter.name)
        if value is True:
            options.append(parameter.opts[0])
        elif value is not None and value is not False:
            for each in value if isinstance(value, list | tuple) else [value]:
                text = _carried(parameter.name, str(each), folder, is_list=words[0] in ("run", "extract"))
                if parameter.param_type_name == "argument":
                    arguments.append(text)
                else:
                    options.append(f"{parameter.opts[0]}={text}")
    return [words[0], *options, "--", *arguments]


def _settings(config: Path | None, sets: list[str] | None) -> Iterator[str]:
    for name, value in choices_from(config, assignments(sets)).items():
        if name.endswith("endpoint_url") and ("@" in urlsplit(value).netloc or urlsplit(value).query):
            raise UsageError(f"{name} holds a secret, which anyone who lists jobs would see; give the nodes the keys")
        yield f"{name}={absolute(value) if name == MOVABLE and os.path.isdir(value) else value}"


def _carried(name: str, text: str, folder: Path, *, is_list: bool) -> str:
    if name not in (*_PLACES, *_SMALL_FILES):
        is_path = name == "exclude" and text.startswith(("./", "../", "~/"))
        return absolute(text) if is_path else text
    uri = absolute(text)
    if uri.startswith(S3_SCHEME) or not os.path.isfile(uri):
        return uri
    copy = folder / f"{len(list(folder.iterdir()))}-{name}{Path(uri).suffix.lower()}"
    if name in _SMALL_FILES:
        shutil.copyfile(uri, copy)
    elif name == "sources" and is_list and copy.suffix in (".csv", ".tsv"):
        _copy_list(uri, copy)
    else:
        return uri
    return copy.name


def _copy_list(uri: str, copy: Path) -> None:
    """Its relative paths start from its own folder, which stays behind."""
    rows = read_rows(Path(uri).read_bytes(), uri)
    has_pairs = any("next_image" in row.cells for row in rows)
    with copy.open("w", newline="", encoding="utf-8-sig") as file:
        lines = ((row.path, row.partner) for row in rows)
        csv.writer(file).writerows([("path", "next_image" if has_pairs else "note"), *lines])
