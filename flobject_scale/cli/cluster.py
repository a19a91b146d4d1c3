"""The commands for work at scale: an estimate first, and then a job on a cluster."""

import tempfile
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option, Typer

from flobject_scale import logs
from flobject_scale.cli.options import (
    AsJson,
    Config,
    Exclude,
    Features,
    MetricsFile,
    MetricsLabels,
    MetricsPush,
    Sets,
    Sources,
    assignments,
    export_metrics,
)
from flobject_scale.cli.show import show
from flobject_scale.errors import UsageError
from flobject_scale.progress import Progress, printable

if TYPE_CHECKING:
    from flobject_scale.cluster.jobs import Jobs, SubmittedJob
    from flobject_scale.planning.estimate import Estimate

app = Typer()


@app.command()
def plan(
    sources: Sources,
    exclude: Exclude = None,
    sample: Annotated[int, Option(min=1, help="Videos to time, two minutes of each at most; and as many images.")] = 8,
    features: Features = None,
    config: Config = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Estimate each stage's core-hours, storage and requests from a sample."""
    from flobject_scale.api import standalone

    estimate = standalone.plan(
        sources, exclude=exclude or (), sample=sample, features=features, settings=assignments(sets), config=config
    )
    frames = f"{estimate.frames:,}"
    if estimate.videos:
        frames += f", from {_duration(estimate.video_hours)} of video"
    lines = {
        "sources": f"{estimate.videos:,} videos and {estimate.images:,} images, {_size(estimate.source_bytes)}",
        "sample": f"{estimate.sampled:,} of them, on this machine; what follows is an estimate",
        "frames": frames,
        "one core": f"{_duration(sum(estimate.core_hours.values()))} for `run`",
        "store": f"{_size(estimate.store_bytes)} after `run`, of which the index is {_size(estimate.index_bytes)}",
    }
    if estimate.weights_bytes:
        lines["weights"] = f"{_size(estimate.weights_bytes)} more in a bucket, or on a cluster"
    summary = [f"{label:<12}{text}" for label, text in lines.items()]
    show(asdict(estimate), [*summary, "", *_stage_table(estimate)], as_json)


def _stage_table(estimate: "Estimate") -> list[str]:
    """Return the lines of a table with each stage's costs."""
    rows = [("command", "stage", "one core", "space", "reads", "writes")]
    for name, stage in estimate.stages.items():
        costs = _duration(stage.core_hours), _size(stage.bytes), f"{stage.reads:,}", f"{stage.writes:,}"
        rows.append((stage.command, name, *costs))
    lines = ["{:<17}{:<11}{:>12}{:>13}{:>15}{:>13}".format(*row) for row in rows]
    return [*lines, "Reads and writes are requests, if the sources and the store are in buckets."]


@app.command(context_settings={"allow_interspersed_args": False})
def submit(
    context: Context,
    address: Annotated[str, Option(metavar="URL", envvar="RAY_API_SERVER_ADDRESS", help="The cluster's dashboard.")],
    words: Annotated[list[str] | None, Argument(metavar="[-- COMMAND...]", help="Any batch command.")] = None,
    detach: Annotated[bool, Option("--detach", help="Print the job's id, and do not wait.")] = False,
    listing: Annotated[bool, Option("--list", help="List the cluster's jobs.")] = False,
    follow: Annotated[str | None, Option(metavar="JOB", help="Show a job's output, and wait for it.")] = None,
    stop: Annotated[str | None, Option(metavar="JOB", help="Stop a job. The same command resumes its work.")] = None,
    as_json: AsJson = False,
    metrics_file: MetricsFile = None,
    metrics_push: MetricsPush = None,
    metrics_labels: MetricsLabels = None,
) -> None:
    """Run a batch command as a Ray job, and exit with its status."""
    from flobject_scale.cli.packing import batch_commands, packed
    from flobject_scale.cluster.jobs import Jobs

    export_metrics(context, None, metrics_file, metrics_push, metrics_labels)
    commands = batch_commands(context.find_root().command)
    command_words: tuple[str, ...] = ()  # the words that name the command, such as ("export", "clips")
    if words:
        command_words = next((command for command in commands if tuple(words[: len(command)]) == command), ())
    given_actions = [request for request in (words, listing, follow, stop) if request]
    if len(given_actions) != 1 or (words and not command_words):
        choices = ", ".join(map(" ".join, commands))
        raise UsageError(f"give one of --list, --follow, --stop, or `--` and a batch command: {choices}")
    if not words:
        _manage_jobs(Jobs(address), follow, stop, as_json)
        return

    options = ["--json"] if as_json else []
    command_line = [" ".join(command_words), *options, *words[len(command_words) :]]
    with tempfile.TemporaryDirectory() as folder:
        _name, *arguments = packed(commands[command_words], command_line, Path(folder))
        jobs = Jobs(address)
        log_options = ["--log-format=json"] if logs.is_json() else []
        job_id = jobs.submit([*log_options, *command_words, *arguments], Path(folder))
    if detach:
        show({"id": job_id}, [job_id], as_json)
    else:
        Progress().note(f"submitted {job_id}")
        raise Exit(_follow(jobs, job_id))


def _manage_jobs(jobs: "Jobs", follow: str | None, stop: str | None, as_json: bool) -> None:
    """Follow the job with the id `follow`, or stop the one with the id `stop`, or else list all."""
    if follow:
        raise Exit(_follow(jobs, follow))
    shown_jobs = [jobs.stop(stop)] if stop else jobs.all()
    for job in shown_jobs:
        show(asdict(job), [_job_line(job)], as_json)


def _follow(jobs: "Jobs", job_id: str) -> int:
    """Print a job's results to stdout and the rest of its log to stderr, and return its exit code.

    A job has one log, in which the lines of its own stdout start with `STDOUT_MARK`.
    """
    from flobject_scale.job import STDOUT_MARK

    has_explained = False  # whether the job's own log has said why it failed

    def relay(line: str) -> None:
        nonlocal has_explained
        has_explained |= line.startswith("error: ") or logs.record_of(line).get("level") in ("ERROR", "CRITICAL")
        text = printable(line.removeprefix(STDOUT_MARK).expandtabs())
        if line.startswith(STDOUT_MARK):
            print(text, flush=True)
        else:
            logs.pass_on(text)

    try:
        job = jobs.follow(job_id, relay)
    except KeyboardInterrupt:
        Progress().note(f"job {job_id} goes on; `flobject submit --follow` and `--stop` take that id")
        raise
    if job.exit_code and not has_explained:
        Progress().note(f"error: job {job.id} has {job.status}: {job.message}")
    return job.exit_code or 0


def _job_line(job: "SubmittedJob") -> str:
    started = datetime.fromtimestamp(job.started or 0).strftime("%Y-%m-%d %H:%M")
    return f"{job.id}  {job.status:<9}  {started}  {job.command}"


def _duration(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.1f} h"
    if hours >= 1 / 60:
        return f"{hours * 60:.1f} min"
    return f"{hours * 3600:.0f} s"


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
