"""Exporting a batch command's metrics for Prometheus: on a port while it runs, and to a text file or a Pushgateway."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPException
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, ProcessCollector, push_to_gateway, start_http_server, write_to_textfile
from prometheus_client.core import Metric as Family
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from flobject_scale import metrics
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.progress import Progress
from flobject_scale.repeating import repeating

_SECONDS_BETWEEN_REPORTS = 15
_PUSH_TIMEOUT = 5
_LAST_SUCCESS = "flobject_run_last_success_timestamp_seconds"
_OWN_LABELS = ("command", "stage", "unit", "version", "job", "instance")


@dataclass(eq=False)  # a registry hashes its collectors
class _Run(Collector):
    """One command's metrics, which are read when Prometheus or a report asks for them."""

    labels: dict[str, str]
    has_figures: bool  # whether this process does the work, and so has the figures in `metrics`
    started: float
    exit_status: int | None = None  # until it has ended

    def collect(self) -> Iterator[Family]:
        is_active = self.exit_status is None
        yield self._single("info", "The version that runs.", 1, version=metadata.version("flobject-scale"))
        yield self._single("active", "1 until the command has ended.", is_active)
        yield self._single("start_timestamp_seconds", "When the command started.", self.started)
        yield self._single("report_timestamp_seconds", "When these figures were taken.", time.time())
        if self.exit_status is not None:
            yield self._single("exit_status", "The command's exit status.", self.exit_status)
        if self.has_figures:
            for metric in metrics.METRICS:
                yield self._single(metric.name, metric.help, metric.value, metric.kind)
            yield from self._stages()

    def success(self) -> Family:
        """Return the metric which says that this command has just succeeded."""
        return self._single("last_success_timestamp_seconds", "When the command last ended with status 0.", time.time())

    def _single(self, name: str, meaning: str, value: float, kind: str = "gauge", **labels: str) -> Family:
        """Return a metric with one sample."""
        family = Family(f"flobject_run_{name}", meaning, kind)
        family.add_sample(f"{family.name}_total" if kind == "counter" else family.name, self.labels | labels, value)
        return family

    def _stages(self) -> Iterator[Family]:
        """Yield the metrics that have a sample for each stage so far."""
        stages = dict(metrics.STAGES)  # the driver may add one meanwhile
        for name, attribute, meaning in (
            ("size", "total", "A stage's work, in its unit."),
            ("done", "done", "How much of that is done."),
            ("seconds", "seconds", "A stage's time on the clock, up to its last result."),
            ("active", "is_active", "1 while a stage runs."),
        ):
            family = Family(f"flobject_run_stage_{name}", meaning, "gauge")
            for stage, progress in stages.items():
                labels = self.labels | {"stage": stage, "unit": progress.unit}
                family.add_sample(family.name, labels, getattr(progress, attribute))
            yield family


class _Fixed(Collector):
    """Some metrics as they are given, with the samples of equal names joined."""

    def __init__(self, families: Iterable[Family]) -> None:
        self._by_name: dict[str, Family] = {}
        for family in families:
            joined = self._by_name.setdefault(family.name, Family(family.name, family.documentation, family.type))
            joined.samples += family.samples

    def collect(self) -> Iterable[Family]:
        return [family for family in self._by_name.values() if family.samples]


@contextmanager
def monitored(
    command: str,
    *,
    listen: str | None = None,
    file: str | None = None,
    pushgateway: str | None = None,
    labels: Mapping[str, str] | None = None,
    has_figures: bool = True,
) -> Iterator[None]:
    """Export the metrics of the batch work in the block, and how it ended.

    A port or file that cannot be used raises at once. After that, and for the Pushgateway, a failure is only a warning.

    Args:
        command: the value of the label `command`.
        listen: "PORT" on loopback, or "HOST:PORT", for Prometheus to scrape.
        file: a file for node_exporter's textfile collector. It is written at the start, every 15 s, and at the end.
        pushgateway: the URL of a Pushgateway, which gets the metrics as often.
        labels: more labels for every metric. With `command`, they tell one scheduled job from another.
        has_figures: False if another process does the work, so that only the start and the end are known.
    """
    run = _Run({**_checked_labels(labels or {}), "command": command}, has_figures, time.time())
    if pushgateway:
        check_pushgateway(pushgateway)
    metrics.reset()
    reporters = []
    if file:
        reporters.append(_Reporter(f"write {file}", _file_writer(Path(file), run)))
    if pushgateway:
        reporters.append(_Reporter(f"push to {pushgateway}", lambda: _push(pushgateway, run)))
    with ExitStack() as stack:
        for reporter in reporters:
            stack.enter_context(reporter.reporting())
        try:
            if listen:
                stack.enter_context(_listening(listen, run))
            yield
        except BaseException as error:
            run.exit_status = _exit_status(error)
            raise
        run.exit_status = 0


def check_pushgateway(url: str) -> None:
    """Raise unless a Pushgateway's address is a URL without a secret, which lists of processes and jobs would show."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not re.search(r"[@?#\s]", url):
            return
    raise UsageError("--metrics-push is a URL such as http://127.0.0.1:9091, with no password or query in it")


def _checked_labels(labels: Mapping[str, str]) -> Mapping[str, str]:
    """Return a user's labels, or raise if Prometheus would refuse one, or this module sets it."""
    for name, value in labels.items():
        if not (re.fullmatch(r"[a-zA-Z][a-zA-Z0-9_]*", name) and value and value.isprintable()):
            raise UsageError("--metrics-label is NAME=VALUE, with only letters, digits and _ in the name")
        if name in _OWN_LABELS:
            raise UsageError(f"the metrics have a label {name} already; choose another name")
    return labels


def _exit_status(error: BaseException) -> int:
    """Return the status with which an exception ends the command."""
    if isinstance(error, KeyboardInterrupt):
        return 130
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    return getattr(error, "exit_code", 1)


@contextmanager
def _listening(address: str, run: _Run) -> Iterator[None]:
    """Serve the run's metrics, and those of the driver's process, for the block."""
    host, _, port = address.rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise UsageError("--metrics-port is a port on loopback, or HOST:PORT, as in 0.0.0.0:9464")
    registry = CollectorRegistry()
    registry.register(run)
    ProcessCollector(registry=registry)
    try:
        server, _thread = start_http_server(int(port), host.strip("[]") or "127.0.0.1", registry)
    except (OSError, UnicodeError) as error:
        raise FlobjectError(f"cannot serve metrics on {address} ({error}); choose another --metrics-port") from None
    with server:
        try:
            yield
        finally:
            server.shutdown()


def _file_writer(file: Path, run: _Run) -> Callable[[], None]:
    """Write the run's metrics to a file, and return a function that does so again. Raises if it cannot."""

    def write() -> None:
        families = [*_kept_metrics(file, run), *run.collect()]
        if run.exit_status == 0:
            families.append(run.success())
        write_to_textfile(str(file), _Fixed(families))

    try:
        write()
    except OSError as error:
        raise FlobjectError(f"cannot write {file} ({error.strerror}); choose another --metrics-file") from None
    except ValueError:
        raise UsageError(f"{file} holds something other than metrics; choose another --metrics-file") from None
    return write


def _kept_metrics(file: Path, run: _Run) -> Iterator[Family]:
    """Yield what a file has of other commands, and this one's last success unless there is a new one."""
    if not file.exists():
        return
    if not file.is_file():  # such as /dev/null, which the new file would replace
        raise ValueError("it is not a regular file")
    for family in text_string_to_metric_families(file.read_text(encoding="utf-8")):
        if family.name != _LAST_SUCCESS or run.exit_status == 0:
            family.samples = [sample for sample in family.samples if not _is_of_run(sample.labels, run)]
        yield family


def _is_of_run(labels: Mapping[str, str], run: _Run) -> bool:
    """Tell whether a sample's labels are those of the same command and job as this run."""
    return {name: value for name, value in labels.items() if name not in ("stage", "unit", "version")} == run.labels


def _push(url: str, run: _Run) -> None:
    """Replace the run's group in a Pushgateway. The last success has a group of its own, which a failure leaves."""
    push_to_gateway(url, "flobject", _Fixed(run.collect()), run.labels, _PUSH_TIMEOUT)
    if run.exit_status == 0:
        push_to_gateway(url, "flobject_success", _Fixed([run.success()]), run.labels, _PUSH_TIMEOUT)


@dataclass
class _Reporter:
    """Sends the metrics to one place. An outage there must not stop the work."""

    action: str  # for the warning
    send: Callable[[], None]
    has_warned: bool = False

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Report from a thread at the start of the block and every few seconds, and once more after it."""
        try:
            with repeating(self._report, _SECONDS_BETWEEN_REPORTS, starts_at_once=True):
                yield
        finally:
            self._report()

    def _report(self) -> None:
        """Send the metrics, and warn at the start of each outage."""
        try:
            self.send()
        except (OSError, ValueError, HTTPException) as error:
            if not self.has_warned:
                Progress().note(f"warning: the metrics are not current, as this command cannot {self.action}: {error}")
            self.has_warned = True
        else:
            self.has_warned = False
