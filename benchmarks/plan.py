"""`flobject plan` against the commands that it estimates, with the sources and the store in a distant bucket."""

import psutil

import flobject_scale
from benchmarks.common import FEATURE_SETS, data, parser_of, scratch, sized, table
from benchmarks.latency import ROUND_TRIP_SECONDS, distant_bucket


def corpus():
    """None of these was used to set the estimate's rates."""
    whole = [data("transitions/news.mp4"), data("mot/TUD-Campus.mp4"), *sorted(data("copies").glob("*.1.mp4"))]
    return sized(whole, sorted(data("motion-masks/videos").glob("ucsd-*"))[:1])


def stored_bytes(store):
    """Without the weights, which `plan` gives apart."""
    return sum(file.size for file in store.reader.catalogue().files() if not file.path.startswith("weights/"))


def cpu_seconds(servers):
    """Of this process and its decoder, but not of the bucket's servers."""
    me = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (me, *me.children()) if process not in servers)


def compared(bucket, servers, features):
    sources = f"{bucket.uri}/sources"
    stages = flobject_scale.plan(sources, features=features, quiet=True).stages.values()
    settings = {"backbone.in_store": "never"}
    store = flobject_scale.open_store(
        f"{bucket.uri}/{features}", features=features, settings=settings, workers=0, quiet=True
    )
    commands = {"run": lambda: store.run(sources), "discover": store.discover}
    commands |= sized({"index --by text": lambda: store.index("text")} if features == "learned" else {}, {})
    commands |= {"track": store.track, "duplicates": store.duplicates}
    size = 0
    for command, call in commands.items():
        bucket.requests()
        started = cpu_seconds(servers)
        call()
        seconds = cpu_seconds(servers) - started
        methods = [request.method for request in bucket.requests() if "?delete" not in request.path]
        size_before, size = size, stored_bytes(store)
        own = [stage for stage in stages if stage.command == command]
        pairs = (
            (round(3600 * sum(stage.core_hours for stage in own)), round(seconds)),
            (round(sum(stage.bytes for stage in own) / 1e3), round((size - size_before) / 1e3)),
            (sum(stage.reads for stage in own), methods.count("GET") + methods.count("HEAD")),
            (sum(stage.writes for stage in own), methods.count("PUT")),
        )
        yield command, *(f"{planned:,} / {real:,}" for planned, real in pairs)


def main():
    chosen = parser_of(__doc__, sized(FEATURE_SETS, ["classic"])).parse_args().parts
    with scratch() as folder, distant_bucket(folder, seconds=sized(ROUND_TRIP_SECONDS, 0)) as bucket:
        servers = psutil.Process().children()
        for path in corpus():
            bucket.client.upload_file(str(path), bucket.uri.rpartition("/")[2], f"sources/{path.name}")
        for features in chosen:
            table(
                [f"{features}: planned / real", "CPU s", "kB", "reads", "writes"], compared(bucket, servers, features)
            )


if __name__ == "__main__":
    main()
