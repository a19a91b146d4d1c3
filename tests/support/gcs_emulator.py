"""`gcp-storage-emulator`, with what it lacks of Google's JSON API. Run as `python gcs_emulator.py PORT`.

Added here, as Google documents them: `ifGenerationMatch=0`, pages and `startOffset` in listings, and parts of an
upload that are sent twice. The emulator takes one request at a time, which makes the condition atomic.
"""

import http.server
import sys
from http import HTTPStatus

from gcp_storage_emulator import server, storage
from gcp_storage_emulator.handlers import objects

finished_uploads = {}


def parameter(request, name, default=""):
    return request.query.get(name, [default])[0]


def refuses(request, response, files, name):
    """Answer 412 if the request must not replace an object, and there is one."""
    exists = name in files.objects.get(request.params["bucket_name"], {})
    if exists and parameter(request, "ifGenerationMatch") == "0":
        response.status = HTTPStatus.PRECONDITION_FAILED
        response.json({"error": {"code": 412, "message": "exists", "errors": [{"reason": "conditionNotMet"}]}})
    return response.status == HTTPStatus.PRECONDITION_FAILED


def insert(request, response, files):
    if not refuses(request, response, files, request.data.get("meta", request.data)["name"]):
        objects.insert(request, response, files)


def upload_part(request, response, files):
    upload = parameter(request, "upload_id")
    start = objects._parse_resumable_content_range(request.get_header("Content-Range"))["start"]
    is_cut = len(request.data or b"") < int(request.get_header("Content-Length"))
    if upload in finished_uploads:
        response.json(finished_uploads[upload])
    elif is_cut or start < files.get_resumable_byte_count(upload):
        objects._resumable_incomplete(response, files, upload)
    elif not refuses(request, response, files, files.resumable[upload]["name"]):
        resource = files.resumable[upload]
        objects.upload_partial(request, response, files)
        if response.status == HTTPStatus.OK:
            finished_uploads[upload] = resource


def list_page(request, response, files):
    bucket = request.params["bucket_name"]
    if bucket not in files.buckets:
        response.status = HTTPStatus.NOT_FOUND
        return
    items, _ = files.get_file_list(bucket, parameter(request, "prefix"), parameter(request, "delimiter"))
    start = parameter(request, "pageToken") or parameter(request, "startOffset")
    items = [item for item in items if item["name"] >= start]
    size = int(parameter(request, "maxResults", 1000))
    following = {"nextPageToken": items[size]["name"]} if len(items) > size else {}
    response.json({"items": items[:size], **following})


if __name__ == "__main__":
    replacements = {objects.insert: insert, objects.upload_partial: upload_part, objects.ls: list_page}
    for _, handlers in server.HANDLERS:
        handlers.update({method: replacements.get(handler, handler) for method, handler in handlers.items()})
    storage.Storage._write_config_to_file = lambda _: None  # it would write all metadata out at every change
    storage.Storage.delete_file = storage.Storage._hard_delete_file  # nothing here restores a deleted object
    http.server.HTTPServer.request_queue_size = 1024
    server.create_server("127.0.0.1", int(sys.argv[1]), in_memory=True).run()
