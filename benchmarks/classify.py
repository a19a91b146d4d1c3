"""The paper's tables on the stand-ins for its data sets, through the command itself."""

import argparse
import subprocess
from pathlib import Path

from benchmarks.common import FLOBJECT, data, sized


def camvid_windows(model, out):
    """Each of the four drives is left out in turn."""
    out.mkdir(exist_ok=True)
    for name in ("cars", "people"):
        header, *lines = data(f"presence/{name}-camvid.csv").read_text().splitlines()
        drives = (f"{line},{Path(line.partition(',')[0]).name.partition('_')[0]}" for line in lines)
        (out / f"{name}.csv").write_text("\n".join([f"{header},drive", *drives]))
        options = [
            "--crop",
            "--group=drive",
            "--repeats=4",
            "--no-curves",
            "--set=extract.size=128",
            "--root",
            data(""),
        ]
        print(f"\n# {name}", flush=True)
        subprocess.run([FLOBJECT, "evaluate", "classify", out / f"{name}.csv", "--model", model, *options], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="classify-results")
    parser.add_argument("--config", help="such as configs/paper.toml")
    parser.add_argument("--model", help="compare descriptors on CamVid's windows, by this model's words and topics")
    options = parser.parse_args()
    if options.model:
        camvid_windows(options.model, Path(options.out))
        return
    cars, people = (data(f"presence/{name}-video/labels.csv") for name in ("cars", "people"))
    experiments = {
        "cars": [cars, "--group=scene"],
        "people": [people, "--group=scene", "--no-curves"],
        "caltech": [data("caltech-cars/labels.csv"), "--grey", "--learn-from", cars, "--no-curves"],
        "cross": [cars, "--group=scene", "--grey", "--test", data("caltech-cars/labels.csv"), "--no-curves"],
    }
    common = [
        "--set=features.set=classic",
        "--set=extract.size=128",
        *(["--config", options.config] if options.config else []),
    ]
    common += sized([], ["--repeats=1", "--set=extract.size=64", "--set=features.words=20", "--set=train.sweeps=3"])
    for name, arguments in experiments.items():
        print(f"\n# {name}", flush=True)
        subprocess.run(
            [FLOBJECT, "evaluate", "classify", *arguments, *common, f"--out={options.out}/{name}"], check=True
        )


if __name__ == "__main__":
    main()
