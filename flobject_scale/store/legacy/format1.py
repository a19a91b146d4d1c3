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
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import COUNTS, LOST, Content, Name, Receipt, Shard, Source
from flobject_scale.store.folder import Blob, File, Folder
from flobject_scale.store.log import Recipe, Record, State
from flobject_scale.store.pages import Row

_MOVED = ("frames", "features", "ledger", "checkpoints", "tokens/sampled")  # the last two are of an interrupted run


def as_current(folder: Folder, state: State) -> State:
    if state.serial is not None:
        return state
    return state.after(upgrade(folder, state)).model_copy(
        update={"length": state.length, "is_upgraded_in_memory": True}
    )


def upgrade(folder: Folder, state: State) -> Record:
    """Return the record that makes the state one of format 2."""
    serials = {file.path: serial for serial, file in enumerate(state.of_kind("frames"))}
    state = state.model_copy(update={"settings": settings_of(state)})
    recipes, features = _recipes(state), {file.inputs[0]: file for file in state.of_kind("features")}
    rows: list[Row] = [
        _shard(state.files[path], features.get(path), recipes).numbered(serial, serial + 1)
        for path, serial in serials.items()
    ]
    settings = json.dumps({key[8:]: value for key, value in state.settings.items() if key.startswith("extract.")})
    for receipts in _ledger(folder, state).values():
        rows += _source_rows(list(receipts.values()), serials, settings)
    rows += [Name(name=name, outcome="removed", banned=True) for name in state.removed]
    record, _ = Catalogue(folder, state).record_of(rows, ())
    indexes = {by: recipe.key for by, recipe in recipes.items() if _has_index(state, recipe)}
    # An index that was out of date has no recipe here. It keeps its name, so that it is built again.
    indexes = {by: "" for by in ("gist", "words", "flda", "sift-pyramid") if state.of_kind(f"index/{by}")} | indexes
    spans = {path: (serial, serial + 1) for path, serial in serials.items()}
    tokens = [
        file.model_copy(update={"span": spans.get(str(file.notes["shard"]))})
        for file in state.of_kind("tokens/labelled")
    ]
    dropped = [file.path for kind in _MOVED for file in state.of_kind(kind)]
    used = {recipe.key: recipe for recipe in recipes.values()}
    parts = {"recipes": used, "indexes": indexes, "settings": state.settings}
    return Record(add=tokens, drop=dropped, serial=len(serials), removed=[], **parts).then(record)


def source_id(name: str, version: str) -> str:
    return hashlib.blake2b(f"{name}\0{version}".encode(), digest_size=16).hexdigest()


def index_files(state: State, by: str) -> list[tuple[File, File]]:
    """Return each shard's table and FAISS file, if that index is still in format 1."""
    vectors = (file for file in state.of_kind(f"index/{by}") if file.path.endswith(".faiss"))
    return [(state.files[file.inputs[0]], file) for file in vectors if file.inputs[0] in state.files]


def settings_of(state: State) -> dict[str, Any]:
    """Return a store's settings as they are in the present format."""
    settings = dict(state.settings)
    if state.serial is None and settings.get("features.set") == "learned":
        settings["features.scene_patches"] = 0  # its scene vectors are of whole pictures
    if state.serial is None and settings.get("train.max_pairs") == 50_000:
        settings["train.max_pairs"] = None  # the default, which now goes by the feature set
    return settings


def _recipes(state: State) -> dict[str, Recipe]:
    def chosen(*names: str) -> dict[str, Any]:
        return {f"features.{name}": state.settings[f"features.{name}"] for name in names}

    recipes = {"gist": Recipe(encoder="gist")}
    if textons := state.newest("index/textons"):
        recipes["sift-pyramid"] = Recipe(encoder="sift-pyramid", files=(textons,))
    vocabulary, model = state.newest("vocabulary"), state.newest("models/default")
    if vocabulary and _is_current(vocabulary, state):
        patches = (
            chosen("set", "patches") if vocabulary.notes["set"] == "classic" else chosen("set", "weights", "model")
        )
        recipes["words"] = Recipe(encoder="words", settings=patches, files=(vocabulary,))
        if vocabulary.notes["set"] == "learned":
            recipes["learned"] = Recipe(encoder="learned", settings=chosen("weights", "model", "scene_patches"))
        if model and model.inputs[0] == vocabulary.path:
            recipes["flda"] = Recipe(encoder="flda", settings=patches, files=(vocabulary, model))
    return recipes


def _is_current(vocabulary: File, state: State) -> bool:
    from flobject_scale.settings import Settings

    return vocabulary.recipe.startswith(Settings.of(state.settings).features.fingerprint())


def _has_index(state: State, recipe: Recipe) -> bool:
    basis = recipe.files[-1].sha256[:16] if recipe.files else recipe.settings.get("features.weights")
    expected = f"{recipe.encoder}-{basis}" if basis else recipe.encoder
    return {rows.recipe for rows, _ in index_files(state, recipe.encoder)} == {expected}


def _shard(frames: File, features: File | None, recipes: dict[str, Recipe]) -> Shard:
    held = {}
    if features:
        is_current = "words" in recipes and features.recipe.endswith(recipes["words"].files[0].sha256[:16])
        columns = {"gist", "words", "learned"} if is_current else {"gist"}
        held = {recipes[name].key: Blob.of(features) for name in columns & recipes.keys()}
    return Shard(last="", first=0, file=Blob.of(frames), memory=2 * frames.size, features=held, **frames.counts)


def _ledger(folder: Folder, state: State) -> dict[str, dict[int, dict[str, Any]]]:
    ledger: dict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
    for receipt in _receipts(folder, state):
        ledger[receipt["source"]][receipt["piece"]] = receipt
    return ledger


def _receipts(folder: Folder, state: State) -> Iterator[dict[str, Any]]:
    """Yield them oldest first. Where the ledger is damaged, the frames files' footers have their own."""
    is_whole = True
    for file in state.of_kind("ledger"):
        try:
            yield from tables.read(folder, file).to_pylist()
        except DamagedStoreError:
            is_whole = False
    for file in () if is_whole else state.of_kind("frames"):
        with suppress(DamagedStoreError):
            rows = json.loads(tables.footer(folder, file)[b"flobject.receipts"])
            yield from (row | {"shard": file.path} for row in rows)


def _source_rows(receipts: list[dict[str, Any]], serials: dict[str, int], settings: str) -> list[Row]:
    def receipt(row: dict[str, Any]) -> Receipt:
        if row["shard"] and row["shard"] not in serials:
            return Receipt(piece=row["piece"], outcome="skipped", reason=LOST)
        fields = {name: row[name] for name in ("piece", "outcome", "reason", *COUNTS)}
        return Receipt(serial=serials.get(row["shard"], -1), **fields)

    first = receipts[0]
    name = Name(name=first["source"], **{field: first[field] for field in ("kind", "version", "partner")})
    if not name.version:
        return [name.model_copy(update={"outcome": "skipped", "reason": first["reason"]})]
    size, identity = int(name.version.partition("-")[0]), source_id(name.name, name.version)
    source = Source(
        source_id=identity,
        source=name.name,
        names=(name.name,),
        kind=name.kind,
        content=f"{size:016x}--{identity}",  # its digest is learnt when a run next lists it
        size=size,
        settings=settings,
        pieces=max(row["pieces"] for row in receipts),
    ).with_receipts(map(receipt, receipts))
    return [source, name.of(source), Content(content=source.content, source_id=identity)]
