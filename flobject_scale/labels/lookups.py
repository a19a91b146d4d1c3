"""What a store keeps so that questions about labels stay cheap: the labelled images' own index, and their tokens."""

from functools import partial

import pyarrow as pa

from flobject_scale.encoders.base import Encoder, serving_encoder
from flobject_scale.encoders.token_cache import LABELLED, StoredFrame, cache_tokens, retain_tokens, token_files
from flobject_scale.labels.label_rows import is_trained, labelled_sources
from flobject_scale.search.index.blocks import Block
from flobject_scale.stages.work import Work, timed
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import File, Outbox
from flobject_scale.store.label_tables import labelled_images
from flobject_scale.store.log import State

LABELLED_INDEX = "index/labelled"


def labelled_index(state: State, encoder: Encoder) -> File | None:
    file, labels = state.newest(LABELLED_INDEX), state.newest("labels")
    return file if file and labels and file.recipe == _recipe(labels, encoder) else None


@timed("index")
def index_labelled(work: Work) -> None:
    """Give the labelled images one block of their own, so that `parse` and `detect` search nothing else."""
    labels = work.state.newest("labels")
    encoder = serving_encoder(work.folder, work.state, work.settings, work.settings.features.scene_kind)
    if not (labels and encoder):
        return
    old = labelled_index(work.state, encoder)
    if old and old.counts["frames"] == labels.counts["rows"]:
        return
    sources = labelled_sources(work.catalogue)
    shards = work.catalogue.shards_of(sources)
    is_ready = shards and all(encoder.recipe.key in shard.features for shard in shards)
    if is_ready and not (old and old.counts["frames"] == sum(source.usable for source in sources)):
        build = partial(_index, work.outbox, encoder, _recipe(labels, encoder), [each.source_id for each in sources])
        work.commit(list(work.pool.map(build, [shards])), work.state.of_kind(LABELLED_INDEX))


def cache_labelled_tokens(work: Work) -> None:
    features = work.settings.features
    if (
        features.feature_set.labels_from_tokens
        and work.state.newest("labels")
        and not is_trained(work.catalogue, features)
    ):
        tables = work.catalogue.rows_of(labelled_sources(work.catalogue), ["content_hash"])
        frames = (
            StoredFrame(shard, row["row"], row["content_hash"]) for shard, own in tables for row in own.to_pylist()
        )
        cache_tokens(work, LABELLED, frames)


def forget_lookups(work: Work) -> None:
    """Drop what is kept of pictures that are no longer labelled."""
    labels, index = work.state.newest("labels"), work.state.of_kind(LABELLED_INDEX)
    stale = [file for file in index if not (labels and file.recipe.startswith(labels.sha256[:16]))]
    features = work.settings.features
    if features.weights and (current := token_files(work.state, features, LABELLED)):
        stale += [file for file in work.state.of_kind(LABELLED) if file not in current]
    if stale:
        work.commit(drop=stale)
    if files := work.state.of_kind(LABELLED):
        wanted = set(labelled_images(work.catalogue)["content_hash"].to_pylist())
        retain_tokens(work, files, lambda content_hash, _: content_hash in wanted)


def _recipe(labels: File, encoder: Encoder) -> str:
    return f"{labels.sha256[:16]}-{encoder.recipe.key}"


def _index(outbox: Outbox, encoder: Encoder, recipe: str, source_ids: list[str], shards: list[Shard]) -> File:
    wanted = pa.array(source_ids)
    block = Block.joined(Block.of_shard(outbox.folder, shard, encoder, wanted) for shard in shards)
    return block.put(outbox, LABELLED_INDEX, None, recipe)
