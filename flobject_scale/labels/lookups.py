"""What a store keeps so that questions about labels stay cheap: the labelled images' own index, and their tokens."""

from functools import partial

import pyarrow as pa

from flobject_scale.encoders.base import Encoder, serving_encoder
from flobject_scale.encoders.token_cache import LABELLED, StoredFrame, cache_tokens, retain_tokens, token_files
from flobject_scale.labels.label_rows import is_trained, labelled_sources
from flobject_scale.labels.recipes import LabelledIndexRecipe
from flobject_scale.search.index.blocks import IndexBlock
from flobject_scale.stages.work import Work, timed
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import File, Outbox
from flobject_scale.store.label_tables import labelled_images
from flobject_scale.store.log import State

LABELLED_INDEX = "index/labelled"


def labelled_index(state: State, encoder: Encoder) -> File | None:
    """Return the labelled images' own index, if it is of the present labels and this encoder."""
    index = state.newest(LABELLED_INDEX)
    labels = state.newest("labels")
    if index and labels and index.recipe == LabelledIndexRecipe.of(labels, encoder.recipe.key).key:
        return index
    return None


@timed("index")
def index_labelled(work: Work) -> None:
    """Give the labelled images one block of their own, so that `parse` and `detect` search nothing else."""
    labels = work.state.newest("labels")
    encoder = serving_encoder(work.folder, work.state, work.settings, work.settings.features.scene_kind)
    if not (labels and encoder):
        return
    old = labelled_index(work.state, encoder)
    if old and old.counts["frames"] == labels.counts["rows"]:
        return  # it has every labelled image
    sources = labelled_sources(work.catalogue)
    shards = work.catalogue.shards_of(sources)
    if not shards or any(encoder.recipe.key not in shard.features for shard in shards):
        return  # the images have yet to be encoded
    if old and old.counts["frames"] == sum(source.usable for source in sources):
        return  # it has every image that can be indexed
    recipe = LabelledIndexRecipe.of(labels, encoder.recipe.key)
    build = partial(_write_index, work.outbox, encoder, recipe.key, [source.source_id for source in sources])
    work.commit(list(work.pool.map(build, [shards])), work.state.of_kind(LABELLED_INDEX))


def cache_labelled_tokens(work: Work) -> None:
    """Store the labelled images' tokens, if detectors are about to be trained on them."""
    features = work.settings.features
    if not (features.feature_set.labels_from_tokens and work.state.newest("labels")):
        return
    if is_trained(work.catalogue, features):
        return
    tables = work.catalogue.rows_of(labelled_sources(work.catalogue), ["content_hash"])
    frames = (
        StoredFrame(shard, row["row"], row["content_hash"]) for shard, table in tables for row in table.to_pylist()
    )
    cache_tokens(work, LABELLED, frames)


def forget_lookups(work: Work) -> None:
    """Drop the index of earlier labels, and the tokens of other models or of pictures that are no longer labelled."""
    labels = work.state.newest("labels")
    index = work.state.of_kind(LABELLED_INDEX)
    stale = [file for file in index if not (labels and LabelledIndexRecipe.parse(file.recipe).is_for(labels))]
    features = work.settings.features
    if features.weights and (current := token_files(work.state, features, LABELLED)):
        stale += [file for file in work.state.of_kind(LABELLED) if file not in current]
    if stale:
        work.commit(drop=stale)
    if files := work.state.of_kind(LABELLED):
        wanted = set(labelled_images(work.catalogue)["content_hash"].to_pylist())
        retain_tokens(work, files, lambda content_hash, _: content_hash in wanted)


def _write_index(outbox: Outbox, encoder: Encoder, recipe: str, source_ids: list[str], shards: list[Shard]) -> File:
    """Write one block with these sources' vectors, which are read from the shards' features."""
    wanted = pa.array(source_ids)
    block = IndexBlock.joined(IndexBlock.of_shard(outbox.folder, shard, encoder, wanted) for shard in shards)
    return block.put(outbox, LABELLED_INDEX, None, recipe)
