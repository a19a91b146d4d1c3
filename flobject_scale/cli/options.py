"""Options that many commands share, and the store that they describe."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Context, Option

from flobject_scale.arguments import ENCODER_HELP, FILTERS, Filter, SearchOption, search_parameters
from flobject_scale.errors import UsageError
from flobject_scale.files.clouds import SCHEMES
from flobject_scale.names import MOVABLE, FeatureSetName

if TYPE_CHECKING:
    from flobject_scale.api.store import Store
    from flobject_scale.objects.analyzer import Analyzer
    from flobject_scale.settings import Settings

Command = Callable[..., Any]

SOURCES_HELP = f"Files, folders, globs, CSV lists, or {SCHEMES} prefixes."

Sources = Annotated[list[str], Argument(metavar="SOURCE...", help=SOURCES_HELP)]
SomeSources = Annotated[list[str] | None, Argument(metavar="[SOURCE...]", help="Only these files, folders or globs.")]
EveryFrame = Annotated[bool, Option("--every-frame", help="In place of one frame a shot.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only estimate the time.")]
Exclude = Annotated[list[str] | None, Option(metavar="GLOB", help="Skip the files and folders that match.")]
AsJson = Annotated[bool, Option("--json", help="Print results as JSON, one object a line.")]
Config = Annotated[Path | None, Option(metavar="FILE.toml", help="Read settings from a file.")]
Sets = Annotated[
    list[str] | None, Option("--set", metavar="SECTION.KEY=VALUE", help="One setting; see `flobject settings`.")
]
Uri = Annotated[str, Option("--store", metavar="STORE", help=f"The store: a folder, or an {SCHEMES} prefix.")]
Workers = Annotated[
    int | None, Option(min=0, help="Ray actors; by default one a CPU, unless the work is short. 0 works without Ray.")
]
Address = Annotated[str | None, Option(help="A Ray cluster to use in place of an embedded one, or `auto`.")]
MetricsPort = Annotated[str | None, Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics while it runs.")]
MetricsFile = Annotated[str | None, Option(metavar="FILE", help="Keep its metrics in a file, for node_exporter.")]
MetricsPush = Annotated[str | None, Option(metavar="URL", help="Send its metrics to a Pushgateway.")]
MetricsLabels = Annotated[
    list[str] | None, Option("--metrics-label", metavar="NAME=VALUE", help="A label for them; may be repeated.")
]
ModelName = Annotated[str, Option(metavar="NAME", help="Which of the store's models.")]
Threshold = Annotated[float | None, Option(min=0, max=1, help="The objectness above which a pixel is an object's.")]
Images = Annotated[list[str], Argument(metavar="IMAGE...", help="Images, or folders of them.")]
Labels = Annotated[list[str] | None, Option("--label", metavar="CLASS", help="Only this class; may be repeated.")]
Annotations = Annotated[
    str, Argument(help="COCO, VOC, YOLO, CVAT, LabelMe or labelme files, or masks: a file or folder.")
]
ImageFolder = Annotated[str, Option("--images", metavar="DIR", help="The images that they describe.")]
ClassList = Annotated[str | None, Option("--classes", metavar="FILE", help="Names the classes of masks, or of YOLO.")]
Only = Annotated[str | None, Option(metavar="LIST", help="A file that names the images to take, one a line.")]
Synonyms = Annotated[str | None, Option(metavar="FILE", help="Lines of `class, other name, ...` to merge.")]
By = Annotated[str | None, Option(metavar="ENCODER", help=ENCODER_HELP)]
Features = Annotated[FeatureSetName | None, Option(help="The feature set. A store remembers it, and can change over.")]
FeatureSet = Annotated[FeatureSetName | None, Option(help="The feature set; `classic` needs no download.")]


def seconds(text: str) -> float:
    """Parse a time such as 90.5, 1:30 or 0:01:30."""
    if not re.fullmatch(r"(\d+:){0,2}\d+(\.\d+)?", text):
        raise BadParameter("write seconds, as in 90.5, or 1:30, or 0:01:30")
    return sum(float(field) * 60**position for position, field in enumerate(reversed(text.split(":"))))


def assignments(sets: list[str] | None) -> dict[str, str]:
    """Parse the values of `--set` into settings by name."""
    chosen = {}
    for text in sets or ():
        name, equals, value = text.partition("=")
        if not equals:
            raise UsageError(f"--set {text} has no value; write --set section.key=value")
        chosen[name.strip()] = value.strip()
    return chosen


def open_for_queries(store: Uri, config: Config = None, sets: Sets = None) -> "Store":
    """Open the store for a command that needs no workers."""
    return open_for_batches(store, config, sets)


def open_for_batches(
    store: Uri,
    config: Config = None,
    sets: Sets = None,
    features: Features = None,
    workers: Workers = None,
    address: Address = None,
) -> "Store":
    """Open the store for a command that may use workers."""
    from flobject_scale.api.store import open_store

    return open_store(
        store, config=config, settings=assignments(sets), features=features, workers=workers, address=address
    )


def export_metrics(
    command_context: Context,
    metrics_port: MetricsPort = None,
    metrics_file: MetricsFile = None,
    metrics_push: MetricsPush = None,
    metrics_labels: MetricsLabels = None,
) -> None:
    """Export the running command's metrics until it ends, if any of these options asks for that."""
    if not (metrics_port or metrics_file or metrics_push):
        return
    from flobject_scale.monitoring import monitored

    command = command_context.command_path.partition(" ")[2]
    labels = {name: value for name, _, value in (text.partition("=") for text in metrics_labels or ())}
    command_context.with_resource(
        monitored(
            command,
            listen=metrics_port,
            file=metrics_file,
            pushgateway=metrics_push,
            labels=labels,
            has_figures=command != "submit",
        )
    )


def _read_settings(config: Config = None, sets: Sets = None) -> "Settings":
    """Return the settings for a command that has no store."""
    from flobject_scale.settings import Settings, choices_from

    return Settings.of(choices_from(config, assignments(sets)))


def _load_analyzer(
    store: Annotated[str | None, Option(metavar="STORE", help="The store that holds the model.")] = None,
    model: Annotated[str | None, Option(metavar="NAME|FILE.npz", help="One of its models, or a model file.")] = None,
    config: Config = None,
    sets: Sets = None,
) -> "Analyzer":
    """Load a trained model from a store or from a file."""
    from flobject_scale.objects.analyzer import load_model
    from flobject_scale.settings import REMEMBERED, choices_from

    for name in assignments(sets):
        # A model brings the settings that it was trained with. Only the location of its weights may change.
        if name.startswith(REMEMBERED) and name not in MOVABLE:
            raise UsageError(f"a trained model fixes {name}; leave it out")
    is_model_file = model is not None and model.lower().endswith(".npz")
    if store and not is_model_file:
        return open_for_queries(store, config, sets).analyzer(model or "default")
    if not model:
        raise UsageError("name a model: --store STORE, or --model FILE.npz")
    return load_model(model, choices_from(config, assignments(sets)))


def _filter_parameter(name: str, declared: Filter) -> inspect.Parameter:
    """Return the parameter from which Typer makes a filter's option."""
    option = functools.partial(Option, f"--{declared.option}", help=declared.help)
    repeated = functools.partial(option, help=f"{declared.help} May be repeated.")
    annotations = {
        "paths": Annotated[list[str] | None, repeated(metavar="PATH")],
        "classes": Annotated[list[str] | None, repeated(metavar="CLASS")],
        "flags": Annotated[list[str] | None, repeated(metavar="FLAG")],
        "seconds": Annotated[
            float | None, option(parser=seconds, metavar="TIME", help=f"{declared.help} As in 90 or 1:30.")
        ],
        "number": Annotated[float | None, option(min=0)],
        "switch": Annotated[bool, option()],
        "expression": Annotated[str | None, option(metavar="EXPRESSION")],
    }
    default = False if declared.kind == "switch" else None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotations[declared.kind]
    )


def _search_option(name: str, declared: SearchOption) -> Any:
    """Return the Typer option that reads a search option."""
    flag = f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"
    details: dict[str, dict[str, Any]] = {
        "count": {"min": 1},
        "encoder": {"metavar": "ENCODER"},
        "switch": {},
        "score": {"min": 0, "max": 1},
    }
    return Option(flag, help=declared.help, **details[declared.kind])


def _collector(parameters: Iterable[inspect.Parameter]) -> Callable[..., dict[str, Any]]:
    """Return a function with these parameters, which returns its arguments as a dict. Typer reads its signature."""

    def collect(**arguments: Any) -> dict[str, Any]:
        return arguments

    collect.__signature__ = inspect.Signature(list(parameters))  # type: ignore[attr-defined]
    return collect


def with_options_of(provider: Callable[..., Any], name: str = "") -> Callable[[Command], Command]:
    """Return a decorator that lets commands share options, by dependency injection.

    In the signature that Typer reads, the command's parameter `name`, by default its first, gives way to the
    parameters of `provider`. When the command runs, those options go to `provider`, whose result is passed as `name`.
    """
    shared_parameters = inspect.signature(provider).parameters

    def decorate(command: Command) -> Command:
        command_parameters = inspect.signature(command).parameters
        replaced = name or next(iter(command_parameters))

        @functools.wraps(command)
        def wrapper(**arguments: Any) -> Any:
            shared_arguments = {option: arguments.pop(option) for option in shared_parameters}
            arguments[replaced] = provider(**shared_arguments)
            return command(**arguments)

        parameters: list[inspect.Parameter] = []
        for parameter in command_parameters.values():
            if parameter.name == replaced:
                parameters += shared_parameters.values()
            else:
                parameters.append(parameter)
        # As keywords, those with defaults may come before those without.
        signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters])
        wrapper.__signature__ = signature  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def with_search_options(*names: str) -> Callable[[Command], Command]:
    """Return a decorator that adds these search options, or all, and passes them as the dict `options`."""
    parameters = [parameter for parameter in search_parameters(_search_option) if not names or parameter.name in names]
    return with_options_of(_collector(parameters), "options")


def with_metrics(command: Command) -> Command:
    """Add the options of `export_metrics` to a command, after its own."""

    @functools.wraps(command)
    def wrapper(*, metrics: None, **arguments: Any) -> Any:
        return command(**arguments)

    parameters = [*inspect.signature(command).parameters.values()]
    parameters.append(inspect.Parameter("metrics", inspect.Parameter.KEYWORD_ONLY, default=None))
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return with_options_of(export_metrics, "metrics")(wrapper)


def with_store_and_workers(command: Command) -> Command:
    """Add the options of a batch command, and pass the store as its first parameter."""
    return with_metrics(with_options_of(open_for_batches)(command))


with_store = with_options_of(open_for_queries)
with_filters = with_options_of(
    _collector(_filter_parameter(name, declared) for name, declared in FILTERS.items()), "filters"
)
with_settings = with_options_of(_read_settings)
with_analyzer = with_options_of(_load_analyzer)
