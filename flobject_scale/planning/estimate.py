"""The estimate that `plan` gives."""

from dataclasses import dataclass

from flobject_scale.cluster.pool import one_thread
from flobject_scale.planning.costs import Cost, Costs
from flobject_scale.planning.requests import requests_of
from flobject_scale.planning.trial import Trial


@dataclass(frozen=True)
class StageEstimate:
    command: str  # that runs it
    core_hours: float
    bytes: int  # that it adds to the store
    reads: int  # GET, HEAD and LIST requests, if the sources and the store are in buckets
    writes: int  # PUT requests


@dataclass(frozen=True)
class Estimate:
    videos: int
    images: int
    source_bytes: int
    sampled: int  # inputs that the rest is judged from
    video_hours: float
    frames: int
    core_hours: dict[str, float]  # of `run`, by stage; training's is for all `train.sweeps`, and it may stop sooner
    store_bytes: int  # after `run`
    index_bytes: int  # a part of those
    index_memory: int  # the part of that which every query goes through, and which should fit in memory
    stages: dict[str, StageEstimate]  # those of `run`, and of the commands that may follow it
    weights_bytes: int  # more, for the model of learned features, in a store that keeps a copy


def estimate_of(trial: Trial) -> Estimate:
    """Estimate a first `run`, and each command that may follow it, from a trial extraction of the inputs."""
    costs = Costs(trial)
    with one_thread():
        index = costs.index()
        of_run = [costs.extraction(), costs.features(), index, costs.shots(), costs.training()]
        later = {
            "discover": costs.discovery(),
            "track": costs.tracking(),
            "duplicates": costs.duplicates(),
            "index --by text": costs.text_index(),
        }
    stages = {cost.stage: _stage_estimate("run", cost, trial) for cost in of_run}
    core_hours = {name: stage.core_hours for name, stage in stages.items() if name != index.stage}
    stages |= {cost.stage: _stage_estimate(command, cost, trial) for command, cost in later.items()}
    return Estimate(
        videos=sum(source.kind == "video" for source in trial.inputs),
        images=sum(source.kind == "image" for source in trial.inputs),
        source_bytes=sum(source.file.size for source in trial.inputs),
        sampled=trial.sampled,
        video_hours=round(trial.totals.video_seconds / 3600, 4),
        frames=round(trial.totals.frames),
        core_hours=core_hours,
        store_bytes=round(sum(cost.bytes for cost in of_run)),
        index_bytes=round(index.bytes),
        index_memory=round(index.memory),
        stages=stages,
        weights_bytes=costs.weights_bytes(),
    )


def _stage_estimate(command: str, cost: Cost, trial: Trial) -> StageEstimate:
    reads, writes = requests_of(cost.stage, trial.totals, cost.core_seconds, cost.items, cost.source_reads)
    return StageEstimate(command, round(cost.core_seconds / 3600, 5), round(cost.bytes), round(reads), round(writes))
