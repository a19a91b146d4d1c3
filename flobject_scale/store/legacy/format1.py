"""Reading a store of format 1. Readers upgrade it in memory, and the first writer commits the same record.

No data file changes. Format 1 listed every file in the log, kept a ledger of receipts by source name, and held all of
a shard's features in one file, which now serves each of its encoders.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from flobject_scale.errors import DamagedStoreError
from flobject_scale.store import log, tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import COUNTS, LOST, Content, Name, Receipt, Shard, Source
from flobject_scale.store.folder import Blob, File, Folder
from flobject_scale.store.legacy.indexes import converted_blocks, old_files
from flobject_scale.store.log import Recipe, Record, State
from flobject_scale.store.pages import CatalogueRow

# The folders whose files leave the log's own list.
_MOVED = ("frames", "features", "ledger", "checkpoints", "tokens/sampled")  # the last two are of an interrupted run


def needs_upgrade(state: State) -> bool:
    """Tell whether a state is in format 1, which did not number its shards."""
    return state.length > 0 and state.serial is None


def as_current(folder: Folder, state: State) -> State:
    """Return the state as an upgrade would leave it, without writing anything."""
    if not needs_upgrade(state):
        return state
    upgraded = state.after(upgrade(folder, state))
    return upgraded.model_copy(update={"length": state.length, "is_upgraded_in_memory": True})


def files_before_upgrade(catalogue: Catalogue) -> dict[str, File]:
    """Return what the log lists, by path, if it has yet to be upgraded. That is more than the catalogue shows."""
    return log.load(catalogue.folder).files if catalogue.state.is_upgraded_in_memory else {}


def upgrade(folder: Folder, state: State) -> Record:
    """Return the one log record that turns a store of format 1 into one of format 2. No data file changes.

    It numbers the frames files as shards, moves them and the receipts into the catalogue, names each encoder's recipe,
    and gives the cached tokens of labelled images the spans of their shards.
    """
    state = state.model_copy(update={"settings": settings_of(state)})
    serials = {file.path: serial for serial, file in enumerate(state.of_kind("frames"))}
    recipes = _recipes(state)
    row_record, _ = Catalogue(folder, state).record_of(_catalogue_rows(folder, state, serials, recipes), ())

    # An outdated index gets "" for its recipe's key. It is still listed, so the next writer builds it again.
    indexes = {by: "" for by in ("gist", "words", "flda", "sift-pyramid") if old_files(state, by)}
    indexes |= {by: recipe.key for by, recipe in recipes.items() if _has_index(state, recipe)}

    spans = {path: (serial, serial + 1) for path, serial in serials.items()}
    tokens = [
        file.model_copy(update={"span": spans.get(str(file.notes["shard"]))})
        for file in state.of_kind("tokens/labelled")
    ]
    record = Record(
        add=tokens,
        drop=[file.path for kind in _MOVED for file in state.of_kind(kind)],
        serial=len(serials),
        removed=[],
        recipes={recipe.key: recipe for recipe in recipes.values()},
        indexes=indexes,
        settings=state.settings,
    )
    return record.then(row_record)


def source_id(name: str, version: str) -> str:
    """Return the id that format 1 gave one version of a file."""
    return hashlib.blake2b(f"{name}\0{version}".encode(), digest_size=16).hexdigest()


def settings_of(state: State) -> dict[str, Any]:
    """Return a store's settings as they are in the present format."""
    settings = dict(state.settings)
    if not needs_upgrade(state):
        return settings
    if settings.get("features.set") == "learned":
        settings["features.scene_patches"] = 0  # its scene vectors are of whole pictures
    if settings.get("train.max_pairs") == 50_000:
        settings["train.max_pairs"] = None  # it was the default
    return settings


def _catalogue_rows(
    folder: Folder, state: State, serials: dict[str, int], recipes: dict[str, Recipe]
) -> list[CatalogueRow]:
    """Return the rows of all shards, sources, names and contents. `serials` numbers the frames files by path."""
    features = {file.inputs[0]: file for file in state.of_kind("features")}
    rows: list[CatalogueRow] = [
        _shard(state.files[path], features.get(path), recipes).numbered(serial, serial + 1)
        for path, serial in serials.items()
    ]
    extraction = {
        name.removeprefix("extract."): value for name, value in state.settings.items() if name.startswith("extract.")
    }
    for receipts in _ledger(folder, state).values():
        rows += _source_rows(list(receipts.values()), serials, json.dumps(extraction))
    return rows + [Name(name=name, outcome="removed", banned=True) for name in state.removed]


def _recipes(state: State) -> dict[str, Recipe]:
    """Return today's recipe for each encoder that a format-1 store has files for, by the encoder's name.

    Gist needs no files. The others count only if their vocabulary or model is current.
    """

    def feature_settings(*names: str) -> dict[str, Any]:
        """Return some of the store's `features` settings, by their dotted names."""
        return {f"features.{name}": state.settings[f"features.{name}"] for name in names}

    recipes = {"gist": Recipe(encoder="gist")}
    if textons := state.newest("index/textons"):
        recipes["sift-pyramid"] = Recipe(encoder="sift-pyramid", files=(textons,))
    vocabulary = state.newest("vocabulary")
    model = state.newest("models/default")
    if vocabulary and _is_current(vocabulary, state):
        is_classic = vocabulary.notes["set"] == "classic"
        word_settings = (
            feature_settings("set", "patches") if is_classic else feature_settings("set", "weights", "model")
        )
        recipes["words"] = Recipe(encoder="words", settings=word_settings, files=(vocabulary,))
        if vocabulary.notes["set"] == "learned":
            recipes["learned"] = Recipe(
                encoder="learned", settings=feature_settings("weights", "model", "scene_patches")
            )
        if model and model.inputs[0] == vocabulary.path:
            recipes["flda"] = Recipe(encoder="flda", settings=word_settings, files=(vocabulary, model))
    return recipes


def _is_current(vocabulary: File, state: State) -> bool:
    """Tell whether a vocabulary was made with the store's present settings."""
    from flobject_scale.settings import Settings

    return vocabulary.recipe.startswith(Settings.of(state.settings).features.fingerprint())


def _has_index(state: State, recipe: Recipe) -> bool:
    """Tell whether a format-1 store has an index for an encoder, all of which was made as today's recipe says.

    Format 1 marked each index file with the encoder's name and a digest of the vocabulary, model or weights, if any.
    """
    digest = recipe.files[-1].sha256[:16] if recipe.files else recipe.settings.get("features.weights")
    expected = f"{recipe.encoder}-{digest}" if digest else recipe.encoder
    return {block.table.recipe for block in converted_blocks(state, recipe.encoder)} == {expected}


def _shard(frames: File, features: File | None, recipes: dict[str, Recipe]) -> Shard:
    """Return the catalogue's row, not yet numbered, for a frames file of format 1 and its features file.

    That one features file has a column for each encoder, and is listed under each of their recipes. If it was made with
    an older vocabulary, only its gist is used.
    """
    files_by_recipe = {}
    if features:
        is_current = "words" in recipes and features.recipe.endswith(recipes["words"].files[0].sha256[:16])
        columns = {"gist", "words", "learned"} if is_current else {"gist"}
        files_by_recipe = {recipes[name].key: Blob.of(features) for name in columns & recipes.keys()}
    memory = 2 * frames.size  # a guess at the size of the rows once they are read, which format 1 did not record
    return Shard(last="", first=0, file=Blob.of(frames), memory=memory, features=files_by_recipe, **frames.counts)


def _ledger(folder: Folder, state: State) -> dict[str, dict[int, dict[str, Any]]]:
    """Return the newest receipt of each piece, by the source's name and the piece's number."""
    ledger: dict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
    for receipt in _receipts(folder, state):
        ledger[receipt["source"]][receipt["piece"]] = receipt
    return ledger


def _receipts(folder: Folder, state: State) -> Iterator[dict[str, Any]]:
    """Yield a format-1 store's receipts, oldest first, from the Parquet files in its folder `ledger`.

    If one of those is damaged, the copies of the receipts in the frames files' footers are yielded too.
    """
    is_intact = True
    for file in state.of_kind("ledger"):
        try:
            yield from tables.read(folder, file).to_pylist()
        except DamagedStoreError:
            is_intact = False
    if is_intact:
        return
    for file in state.of_kind("frames"):
        with suppress(DamagedStoreError):
            rows = json.loads(tables.footer(folder, file)[b"flobject.receipts"])
            yield from (row | {"shard": file.path} for row in rows)


def _source_rows(receipts: list[dict[str, Any]], serials: dict[str, int], settings: str) -> list[CatalogueRow]:
    """Return the catalogue's rows for one source, its name and its content, from its receipts of format 1.

    `serials` numbers the frames files by path, and `settings` are those of extraction, as JSON. A file that could not
    be reached has no version, and gets only a name's row.
    """

    def receipt(row: dict[str, Any]) -> Receipt:
        """Convert one row of the ledger. If its frames file has been lost, the piece is to be extracted again."""
        if row["shard"] and row["shard"] not in serials:
            return Receipt(piece=row["piece"], outcome="skipped", reason=LOST)
        fields = {name: row[name] for name in ("piece", "outcome", "reason", *COUNTS)}
        return Receipt(serial=serials.get(row["shard"], -1), **fields)

    first = receipts[0]
    name = Name(name=first["source"], **{field: first[field] for field in ("kind", "version", "partner")})
    if not name.version:
        return [name.model_copy(update={"outcome": "skipped", "reason": first["reason"]})]
    size = int(name.version.partition("-")[0])  # a version starts with the file's size
    new_id = source_id(name.name, name.version)
    source = Source(
        source_id=new_id,
        source=name.name,
        names=(name.name,),
        kind=name.kind,
        content=f"{size:016x}--{new_id}",  # a unique key with no hashes, until a run lists the file and reads it
        size=size,
        settings=settings,
        pieces=max(row["pieces"] for row in receipts),
    ).with_receipts(map(receipt, receipts))
    return [source, name.with_source(source), Content(content=source.content, source_id=new_id)]
