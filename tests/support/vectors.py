"""Stores of given gists, with no pictures behind them."""

import hashlib

import numpy as np
import pyarrow as pa

from flobject_scale import pipeline
from flobject_scale.encoders.builtin import Gist, Words
from flobject_scale.encoders.recipes import VocabularyRecipe
from flobject_scale.media import jpeg
from flobject_scale.shots.table import SHOTS, ShotsTable
from flobject_scale.stages.table_files import put_rows
from flobject_scale.store import tables
from flobject_scale.store.entries import Content, Name, Receipt, Source, frame_id
from flobject_scale.store.shards import put_frames, with_features
from flobject_scale.upkeep.opening import working


def film_name(number):
    return f"s3://footage/2026/{number // 1000:04d}/{number:07d}.mp4"


def film_rows(number, receipts, name=None):
    """The catalogue's rows of one film."""
    name, digest = name or film_name(number), hashlib.sha256(b"%d" % number).hexdigest()
    size = 10**8 + int(digest[:7], 16)
    source = Source(
        source_id=digest[:32],
        source=name,
        names=(name,),
        kind="video",
        content=f"{size:016x}-{digest[48:]}-{digest[16:48]}",
        size=size,
        duration=sum(receipt.frames for receipt in receipts),
        first_time=0.0,
        pieces=len(receipts),
    ).with_receipts(receipts)
    listed = Name(name=name, version=f"{size}-{digest[32:]}").with_source(source)
    return source, listed, Content(content=source.content, source_id=source.source_id)


def frames_of(source_ids, length):
    """Films with a frame a second, each a shot of its own."""
    times = np.tile(np.arange(length, dtype=float), len(source_ids))
    columns = {
        "frame_id": [frame_id(key, time) for key in source_ids for time in range(length)],
        **dict.fromkeys(("time", "shot_start", "shot_end"), times),
        "image": [jpeg.encode(np.zeros((16, 16, 3), np.uint8), 50)] * len(times),
        **dict.fromkeys(("width", "height"), [16] * len(times)),
        "crop": [[0.0, 0.0, 1.0, 1.0]] * len(times),
        **dict.fromkeys(("blank", "moving"), times < 0),
    }
    return pa.table({f.name: columns.get(f.name, pa.nulls(len(times), f.type)) for f in tables.FRAMES}, tables.FRAMES)


def recipes_without_words(work):
    """Those of gist and of words, with a vocabulary that has none and is never learnt again."""
    if not work.state.newest("vocabulary"):
        recipe, notes = str(VocabularyRecipe.current(work.settings.features)), {"set": "classic"}
        counts = {"words": 0, "frames": 10**12, "sampled": 0}
        work.commit([work.outbox.put("vocabulary", "npz", b"", recipe=recipe, counts=counts, notes=notes)])
    recipes = (kind.current_recipe(work.state, work.settings.features) for kind in (Gist, Words))
    return {recipe.key: recipe for recipe in recipes}


def shard_with(outbox, recipes, frames, gists):
    columns = gists, pa.nulls(len(frames), pa.list_(pa.uint16()))
    features = {
        key: pa.table({"frame_id": frames["frame_id"], recipe.encoder: column}).sort_by("frame_id")
        for (key, recipe), column in zip(recipes.items(), columns, strict=True)
    }
    return with_features(outbox, put_frames(outbox, frames), features)


def add_vectors(store, parts, film_length, shard_rows=3000, index=True):
    """Add films whose frames have these gists, in order, and run the index stage."""
    with working(store.folder, store.choices, store.progress, workers=store.workers, new=True) as work:
        recipes = recipes_without_words(work)
        for vectors in (
            part[start : start + shard_rows] for part in parts for start in range(0, len(part), shard_rows)
        ):
            receipt = Receipt(piece=0, outcome="done", serial=work.serial, frames=film_length, usable=film_length)
            first = work.catalogue.total("frames") // film_length
            films = [film_rows(first + number, [receipt]) for number in range(len(vectors) // film_length)]
            frames = frames_of([source.source_id for source, *_ in films], film_length)
            gists = pa.ListArray.from_arrays(np.arange(len(vectors) + 1) * vectors.shape[1], vectors.ravel())
            shard = shard_with(work.outbox, recipes, frames, gists)
            rows = [shard.numbered(work.serial, work.serial + 1), *(row for film in films for row in film)]
            span = work.serial, work.serial + 1  # their shots are of no interest, and would take long
            shots = put_rows(work.outbox, "shots", SHOTS.empty_table(), ShotsTable.recipe, span)
            work.commit([shots], put=rows, serial=work.serial + 1, recipes=recipes)
        if index:
            pipeline.index(work)
