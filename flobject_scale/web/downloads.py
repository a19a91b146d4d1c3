"""Chosen hits as a file."""

import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse

from flobject_scale.api.store import Store
from flobject_scale.errors import NotFoundError, UsageError
from flobject_scale.export.shots import encoded_edit_list
from flobject_scale.media.encode import encode_csv
from flobject_scale.search.browse import hit_by_id
from flobject_scale.search.searcher import Hit
from flobject_scale.web.service import Served

router = APIRouter(tags=["downloads"])

_FILES = {"csv": ("hits.csv", "text/csv"), "edl": ("hits.edl", "text/plain"), "clips": ("clips.zip", "application/zip")}
_COLUMNS = ("frame_id", "source", "time", "start", "end")
_CHUNK_BYTES = 2**20


@router.get("/export", response_class=Response, responses={200: {"content": {kind: {} for _, kind in _FILES.values()}}})
async def export(
    service: Served,
    frame_id: Annotated[
        list[str], Query(min_length=1, max_length=100, description="The hits' frames or tracks, in order.")
    ],
    kind: Annotated[
        Literal["csv", "edl", "clips"],
        Query(alias="format", description="A spreadsheet; a CMX 3600 list; or a ZIP as from `flobject export clips`."),
    ],
) -> Response:
    """The shots of some frames, or the spans of some tracks. Only a spreadsheet has stills."""
    hits = await service.look_up(lambda catalogue: [hit_by_id(catalogue, key) for key in frame_id])
    shots = [hit for hit in hits if hit.time is not None]
    name, media_type = _FILES[kind]
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    if kind == "csv":
        data = encode_csv({column: getattr(hit, column) for column in _COLUMNS} for hit in hits)
        return Response(data, 200, headers, media_type)
    if not shots:
        raise UsageError("those are all stills; choose a shot of a video, or the format csv")
    if kind == "edl":
        data = await service.look_up(lambda catalogue: b"".join(encoded_edit_list(catalogue, shots, "Hits")))
        return Response(data, 200, headers, media_type)
    archive = await service.exports.run(lambda: _zipped(service.store, shots))
    headers["Content-Length"] = str(archive.tell())
    return StreamingResponse(_chunks(archive), 200, headers, media_type)


def _zipped(store: Store, shots: list[Hit]) -> IO[bytes]:
    """Export clips into a temporary ZIP file, and return it open at its end.

    The file has no name, so that nothing is left behind if the client goes.
    """
    with tempfile.TemporaryDirectory() as folder:
        failures = store.export_clips(folder, shots).failed
        if failures:
            raise NotFoundError(f"{failures[0].source}: {failures[0].reason}")
        file = tempfile.TemporaryFile()  # noqa: SIM115
        with zipfile.ZipFile(file, "w") as archive:
            for path in sorted(Path(folder).iterdir()):
                if path.is_file():  # this leaves out the subfolder with the export's ledger
                    archive.write(path, path.name)
    return file


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield a file from its start, and then close it."""
    with file:
        file.seek(0)
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
