"""Where a clip or a picture is from, and the stored duplicates."""

from typing import Annotated

from fastapi import APIRouter, File, UploadFile

from flobject_scale.copies.duplicates.listing import page_of_pairs
from flobject_scale.errors import FlobjectError
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.web import answers
from flobject_scale.web.parameters import Frame, Limit, Offset, SourceIds
from flobject_scale.web.service import Served, Service

router = APIRouter(tags=["copies"])


@router.post("/match")
async def match_upload(
    service: Served, source_id: SourceIds, file: Annotated[UploadFile, File(description="A clip or a picture.")]
) -> answers.Matches:
    """Where in the corpus a clip or a picture is from, if anywhere."""
    data = await service.quick.run(file.file.read)
    await service.check_upload(data)
    return await _matches(service, data, source_id)


@router.get("/match")
async def match(service: Served, source_id: SourceIds, frame_id: Frame) -> answers.Matches:
    """The same for a kept upload, or for a stored frame."""
    data = await service.quick.run(lambda: service.data_of(frame_id))
    return await _matches(service, data, source_id)


@router.get("/duplicates")
async def duplicates(service: Served, offset: Offset = 0, limit: Limit = 100) -> answers.Duplicates:
    """The spans that `flobject duplicates` last found sources to share. A group's pairs are together."""

    def read(catalogue: Catalogue) -> answers.Duplicates:
        if not catalogue.state.newest("duplicates"):
            raise FlobjectError("this store's duplicates have yet to be found; run `flobject duplicates`")
        pairs, more = page_of_pairs(catalogue, offset, limit, service.settings.source)
        names = catalogue.names.get_many(name for pair in pairs for name in (pair.a, pair.b))
        listed = [
            answers.Duplicate(**vars(pair), a_id=names[pair.a].source_id, b_id=names[pair.b].source_id)
            for pair in pairs
        ]
        return answers.Duplicates(pairs=listed, more=more)

    return await service.heavy.run(lambda: service.read_catalogue(read))


async def _matches(service: Service, data: bytes, source_ids: list[str]) -> answers.Matches:
    """Match a clip's or a picture's bytes against some sources, or all, in the heavy queue."""
    sources = await service.names_of(source_ids)
    matches = await service.heavy.run(lambda: service.store.match(data, sources=sources))
    return answers.Matches(matches=matches)
