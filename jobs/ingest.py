"""Bring a store up to date with its sources. Run it as often as you like: it does only what is missing.

ray job submit --working-dir jobs -- python ingest.py s3://stores/main s3://footage/2026
"""

import argparse

from flobject_scale import open_store


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store")
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--config", help="a TOML file of settings, in the working directory")
    parser.add_argument("--compact", action="store_true", help="afterwards, join the small files that runs leave")
    options = parser.parse_args()

    store = open_store(options.store, config=options.config)
    intake = store.run(options.sources)
    if options.compact:
        store.compact()
    print(f"{intake.processed} inputs processed, {intake.failed} failed; {store.status().frames} frames in the store")
    if intake.has_only_failures:
        raise SystemExit("no new input was usable")


if __name__ == "__main__":
    main()
