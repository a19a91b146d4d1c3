"""Run, search and serve the given videos with the `flobject` beside this Python, in the current folder."""

import json
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

FLOBJECT = str(Path(sys.executable).with_name("flobject"))
STORE = ("--store", "store", "--json")


def flobject(*arguments: str) -> dict:
    return json.loads(subprocess.run([FLOBJECT, *arguments, *STORE], stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    status = flobject("run", *sys.argv[1:])
    print(f"{status['videos']} videos, {status['frames']} frames, partial: {status['partial']}")
    assert not status["quarantined"], status["quarantined"]
    assert not status["skipped"], status["skipped"]
    assert status["indexed"]
    assert status["models"]
    assert status["features"] == "learned"
    with subprocess.Popen([FLOBJECT, "serve", "--port=0", *STORE], stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]

            def get(path: str) -> bytes:
                with urlopen(url + path, timeout=120) as response:
                    return response.read()

            assert b"<html" in get("/")
            source = json.loads(get("/api/sources"))["sources"][0]
            Path("query.jpg").write_bytes(get(source["thumbnail"]))
            best = flobject("search", "query.jpg")["hits"][0]
            assert best["source"] == source["source"], best
            assert json.loads(get(f"/api/search?frame_id={best['frame_id']}"))["hits"]
            assert b"ftyp" in get(f"/api/frames/{best['frame_id']}/clip")[:8]
        finally:
            server.terminate()
    print("run, search and serve work")


if __name__ == "__main__":
    main()
