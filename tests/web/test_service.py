"""The API over a real socket."""

import base64
import io
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import requests
from PIL import Image

from flobject_scale.media import jpeg
from flobject_scale.vision.boxes import overlaps
from flobject_scale.web import service
from tests.support.films import scenery, write_video
from tests.support.serving import served
from tests.support.stores import flobject_process, make_corpus, quick_store
from tests.support.streets import street


def get(site, path, **parameters):
    return requests.get(site.url + path, parameters)


def post(site, question, image, **parameters):
    return requests.post(f"{site.url}/api/{question}", params=parameters, files={"file": image})


def payload(url):
    return base64.b64decode(url.partition(",")[2])


def encoded(picture, kind="PNG", **options):
    sink = io.BytesIO()
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(sink, kind, **options)
    return sink.getvalue()


@pytest.mark.parametrize("options", [{}, {"rerank": True}, {"start": 0.5, "end": 0.7}])
def test_search_gives_what_the_store_gives(site, options):
    query = (site.folder / "query.jpg").read_bytes()
    hits = post(site, "search", query, k=4, **options).json()["hits"]
    thumbnails = [get(site, hit.pop("thumbnail")).content for hit in hits]
    assert hits == [asdict(hit) for hit in site.store.search(query, 4, **options)]
    upload = post(site, "uploads", query).json()["frame_id"]
    for frame_id in (upload, hits[0]["frame_id"]):
        assert get(site, "/api/search", frame_id=frame_id, **options).json()["hits"][0]["source"] == hits[0]["source"]
    assert site.store.search(thumbnails[2], 1)[0].frame_id == hits[2]["frame_id"]


@pytest.mark.parametrize("name", ["query.jpg", "films/old.avi"])
def test_match_gives_what_the_store_gives(site, name):
    query = (site.folder / name).read_bytes()
    matches = requests.post(f"{site.url}/api/match", files={"file": query}).json()["matches"]
    assert matches
    assert matches == [asdict(match) for match in site.store.match(query)]


def test_match_refuses_a_long_clip_and_a_file_that_is_no_clip(site, tmp_path):
    long = write_video(tmp_path / "long.mp4", [scenery(1)] * 130, rate=1).read_bytes()
    assert requests.post(f"{site.url}/api/match", files={"file": long}).status_code == 413
    assert requests.post(f"{site.url}/api/match", files={"file": b"notes"}).status_code == 422


def test_answers_are_in_the_pictures_own_pixels(site):
    picture, mask, box = street(50)
    large = encoded(cv2.resize(picture, None, fx=15, fy=15), "JPEG")
    found = post(site, "detect", large, label="<b>car</b>").json()
    assert found["width"] == 1920
    assert found["height"] == 1440
    assert overlaps(np.array([found["detections"][0]["box"]]), 15 * np.array([box])) > 0.5
    classes = np.asarray(Image.open(io.BytesIO(payload(post(site, "parse", large).json()["classes"]))))
    assert (classes[5::10, 5::10] == mask).mean() > 0.9

    small = encoded(scenery(20))
    objectness = np.asarray(Image.open(io.BytesIO(payload(post(site, "analyze", small).json()["objectness"]))))
    np.testing.assert_allclose(objectness / 255, site.store.analyze(small).objectness, atol=0.003)
    assert [f["donor"]["source"] for f in post(site, "motion", small, k=2).json()["fields"]] == [
        hit.source for hit in site.store.motion(small, 2).hits
    ]
    other = post(site, "uploads", encoded(np.roll(scenery(20), 12, axis=1))).json()["frame_id"]
    flow = np.frombuffer(payload(post(site, "align", small, other=other).json()["flow"])[12:], "<f4").reshape(-1, 2)
    np.testing.assert_allclose(np.median(flow, axis=0), [12, 0], atol=0.1)


def test_browsing_and_playing(site):
    [source] = get(site, "/api/sources", contains="OLD.avi").json()["sources"]
    shots = get(site, f"/api/sources/{source['id']}/shots").json()["shots"]
    assert [(shot["start"], shot["end"]) for shot in shots] == [(0, 0.8), (0.8, 1.6)]
    frame, data = get(site, f"/api/frames/{shots[1]['frame_id']}").json(), (site.folder / "films/old.avi").read_bytes()
    for wanted, part in (("", data), ("bytes=5-9", data[5:10]), ("bytes=-4", data[-4:]), ("bytes=9-", data[9:])):
        assert requests.get(site.url + frame["video"], headers={"Range": wanted}).content == part
    pictures = [
        each.to_ndarray(format="rgb24") for each in av.open(io.BytesIO(get(site, frame["clip"]).content)).decode()
    ]
    assert len(pictures) == 20
    assert np.median(cv2.absdiff(pictures[0], scenery(22))) < 6


def test_bad_uploads_are_refused(site):
    whole = encoded(scenery(0), "JPEG")
    for image, status, message in (
        (b"", 422, "empty"),
        (b"%PDF-1.7", 422, "not an image"),
        (whole[: len(whole) // 2], 422, "damaged"),
        (encoded(np.zeros((40, 40, 3), np.uint8)), 422, "blank"),
        (encoded(Image.new("1", (9000, 9000))), 413, "64 megapixels"),
        (bytes(2_100_000), 413, "2,000,000 bytes"),
    ):
        response = post(site, "search", image)
        assert response.status_code == status
        assert message in response.json()["detail"]
    head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    endless = {
        "data": iter([head, *[bytes(2**18)] * 9]),
        "headers": {"Content-Type": "multipart/form-data; boundary=b"},
    }
    assert requests.post(f"{site.url}/api/search", **endless).status_code == 413


def test_requests_name_no_files_and_come_from_no_other_site(site):
    for name in (str(site.folder / "query.jpg")[-60:], "../../query.jpg", f"{site.url}/static/icon.svg"):
        assert get(site, "/api/search", frame_id=name).status_code == 404
    for headers, status in (
        ({"Host": "evil.example"}, 403),
        ({"Origin": "http://evil.example"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Origin": site.url}, 200),
    ):
        assert requests.get(f"{site.url}/api/store", headers=headers).status_code == status
    refused = flobject_process("serve", "--store", site.store.folder.uri, "--host=0.0.0.0")
    assert refused.returncode == 2
    assert "FLOBJECT_TOKEN" in refused.stderr


def test_a_token_a_full_queue_and_a_growing_store_in_s3(bucket, tmp_path):
    store, query = quick_store(f"s3://{bucket}/store"), jpeg.encode(scenery(1), 90)
    store.extract(make_corpus(tmp_path, [0]))
    with served(store.folder.uri, "--set=serve.queue=0", env={"FLOBJECT_TOKEN": "sesame"}) as server:

        def ask(token="sesame", **options):
            headers = {"Authorization": f"Bearer {token}"}
            return requests.post(f"{server.url}/api/search", params=options, files={"file": query}, headers=headers)

        assert [ask("wrong").status_code, get(server, "/api/sources").status_code] == [401, 401]
        assert ask().status_code == 409
        assert "flobject index" in ask().json()["detail"]
        store.run(make_corpus(tmp_path, [1]))
        assert ask().json()["hits"][0]["source"].endswith("clip1.mp4")
        with ThreadPoolExecutor(24) as clients:
            assert set(clients.map(lambda _: ask(rerank=True).status_code, range(24))) == {200, 429}


def test_abandoned_requests_free_their_places_and_typos_are_refused(site):
    frame = post(site, "uploads", encoded(street(50)[0])).json()["frame_id"]
    for _ in range(30):
        with suppress(requests.Timeout):
            requests.get(f"{site.url}/api/parse", {"frame_id": frame}, timeout=0.03)
    assert get(site, "/api/analyze", frame_id=frame).status_code == 200
    assert "no parameter 'labels'" in get(site, "/api/search", frame_id=frame, labels="car").json()["detail"]


def test_schemathesis_finds_no_fault(site, tmp_path):
    frame = get(site, "/api/sources", contains="old").json()["sources"][0]["id"] + "-" + "0" * 13
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"query.frame_id" = "{frame}"\n')
    options = [f"--checks={checks}", "--max-examples=6", "--seed=1", "--phases=fuzzing", "--generation-database=none"]
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{site.url}/openapi.json", *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_every_parameter_is_described(site):
    operations = (each for path in get(site, "/openapi.json").json()["paths"].values() for each in path.values())
    parameters = [parameter for each in operations for parameter in each.get("parameters", ())]
    assert len(parameters) > 80
    assert [each["name"] for each in parameters if not each.get("description")] == []


def test_a_large_picture_that_is_being_decoded_holds_up_no_other(monkeypatch):
    small, decode, release = encoded(scenery(0)), service.decode_image, threading.Event()
    monkeypatch.setattr(
        service, "decode_image", lambda data, **_: decode(data) if data else release.wait(30) and scenery(0)
    )
    with ThreadPoolExecutor(2) as threads:
        large = threads.submit(lambda: service.Picture(b"", 9000, 7000).shown)
        threads.submit(lambda: service.Picture(small, 320, 180).shown).result(20)
        assert not large.done()
        release.set()


def test_reranks_wait_their_turn(site):
    query = (site.folder / "query.jpg").read_bytes()
    with ThreadPoolExecutor(32) as clients:
        statuses = clients.map(
            lambda _: post(site, "search", query, rerank=True, k=1, shortlist=1).status_code, range(32)
        )
        assert set(statuses) == {200}


def test_bad_clips_and_texts_are_refused(site, tmp_path):
    whole = write_video(tmp_path / "a.mp4", [scenery(1)] * 9).read_bytes()
    for data in (b"", whole[: len(whole) // 2], b"%PDF-1.7"):
        assert requests.post(f"{site.url}/api/uploads", files={"file": data}).status_code == 422
    clip = requests.post(f"{site.url}/api/uploads", files={"file": whole}).json()["frame_id"]
    for path, parameters, status in (
        ("search", {"frame_id": clip}, 422),
        ("search", {"text": "?"}, 400),
        ("search", {"text": "a dog"}, 409),
        (f"sources/{clip}/clip", {"start": 0, "end": 500}, 400),
        (f"sources/{clip}/clip", {"start": 500, "end": 501}, 422),
    ):
        assert get(site, f"/api/{path}", **parameters).status_code == status, parameters
