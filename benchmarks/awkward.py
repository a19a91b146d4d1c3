"""Each stored frame of the awkward files against the frame that the `ffmpeg` program shows at its time."""

import subprocess
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common import data, scratch, table
from flobject_scale import open_store
from flobject_scale.media import jpeg
from flobject_scale.vision.picture import Box, grey
from tests.support.films import difference
from tests.support.stores import rows

TONE_MAP = "zscale=t=linear:npl=203,format=gbrpf32le,zscale=p=bt709,tonemap=mobius:desat=0,zscale=t=bt709,"


def shown_by_ffmpeg(path, time):
    probe = ["ffprobe", "-v", "error", "-select_streams", "v:0", "-show_entries", "stream=color_transfer", path]
    transfer = subprocess.check_output(probe)
    is_hdr = b"smpte2084" in transfer or b"arib-std-b67" in transfer
    filters = f"yadif=deint=interlaced,select='gte(t,{time - 0.012})',{TONE_MAP * is_hdr}format=rgb24,scale=iw*sar:ih"
    command = ["ffmpeg", "-i", path, "-vf", filters, "-frames:v", "1", "-f", "image2pipe", "-c:v", "ppm", "-"]
    return jpeg.decode(subprocess.run(command, capture_output=True, check=True).stdout)


def compared(row):
    stored, shown = jpeg.decode(row["image"]), Box(*row["crop"]).of(shown_by_ffmpeg(row["source"], row["time"]))
    small = cv2.resize(shown, stored.shape[1::-1], interpolation=cv2.INTER_AREA)
    correlation = 1.0 if row["blank"] else np.corrcoef(grey(stored).ravel(), grey(small).ravel())[0, 1]
    shape_error = abs(stored.shape[1] * shown.shape[0] / (stored.shape[0] * shown.shape[1]) - 1)
    return 1 - correlation, difference(shown, stored), 100 * shape_error


def main():
    with scratch() as folder:
        store, by_file = open_store(folder, features="classic", workers=0), defaultdict(list)
        store.extract(data("awkward"))
        for row in rows(store):
            by_file[Path(row["source"]).name].append(compared(row))
    header = ["file", "frames", "worst 1 - correlation", "worst mean difference, of 255", "worst shape error, %"]
    table(header, ((name, len(found), *np.max(found, axis=0)) for name, found in sorted(by_file.items())))


if __name__ == "__main__":
    main()
