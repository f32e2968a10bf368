"""Fetching from S3 on the calling thread. botocore's client spends more CPU on a request than decoding its chunk takes.

s3fs makes the first request, and so settles the address, the region and the credentials. The next ones copy it.
"""

from __future__ import annotations

import base64
import re
import time
from typing import Any, NamedTuple
from urllib.parse import quote

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.httpsession import URLLib3Session
from botocore.utils import get_environ_proxies
from fsspec.asyn import sync
from isal.isal_zlib import crc32

from gpuslab.sources.storage.remote.replies import BusyError, current_reply, may_pass, raise_if_named

_SECONDS_A_COPY_LASTS = 60  # botocore renews credentials ten minutes before they expire
_OF_ONE_REQUEST = re.compile("authorization|range|amz-sdk-.*|x-amz-(date|content-sha256|security-token)", re.IGNORECASE)


class _Template(NamedTuple):
    """What all requests to a bucket have in common."""

    url: str  # up to the key
    headers: dict[str, str]
    signer: S3SigV4Auth | None
    made_at: float


class S3Objects:
    """An s3fs file system with a faster `cat_file`."""

    def __init__(self, system: Any) -> None:
        self._system, self._client = system, system.connect()
        self._templates: dict[str, _Template | None] = {}  # by bucket
        self._session: Any = None
        self._client.meta.events.register("before-send.s3.GetObject", _note_request, unique_id="gpuslab-request")
        self._client.meta.events.register("after-call.s3", _note_response, unique_id="gpuslab-response")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._system, name)

    def cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        bucket, key, version = self._system.split_path(path)
        template, stale = None if version else self._templates.get(bucket), time.monotonic() - _SECONDS_A_COPY_LASTS
        if template and template.made_at <= stale:
            self._templates[bucket] = template._replace(made_at=time.monotonic())  # one thread renews it for all
        elif template and (data := self._get(template, key, start, end)) is not None:
            return data
        data = self._system.cat_file(path, start=start, end=end)
        self._templates[bucket] = self._template_from(current_reply().request, key)
        return data

    def _get(self, template: _Template, key: str, start: int | None, end: int | None) -> bytes | None:
        """None for a refusal or a redirection, which s3fs can mend or explain."""
        headers = template.headers if end is None else {**template.headers, "Range": f"bytes={start}-{end - 1}"}
        request = AWSRequest("GET", template.url + quote(key), headers, stream_output=True)
        if template.signer:
            template.signer.add_auth(request)
        response = self._session.send(request.prepare())
        data = response.raw.read()
        current_reply().headers, status = response.headers, response.status_code
        if may_pass(status):
            raise BusyError(status, response.headers)
        if status == 404:
            raise_if_named(status, data)
            raise FileNotFoundError(key)
        if status not in (200, 206):
            return None
        if len(data) != int(response.headers.get("content-length", len(data))):
            raise ConnectionResetError("the response was cut short")
        checksum = response.headers.get("x-amz-checksum-crc32", "-")  # with a dash, it is one of the upload's parts
        if status == 200 and "-" not in checksum and base64.b64decode(checksum) != crc32(data).to_bytes(4, "big"):
            raise ConnectionResetError("the response doesn't have the object's checksum")
        return data

    def _template_from(self, request: Any, key: str) -> _Template | None:
        """None for a request that can't be copied: one with a query, or with another kind of signature."""
        if request is None or not request.url.endswith(f"/{quote(key)}") or "?" in request.url:
            return None
        sent = {name: value.decode() if isinstance(value, bytes) else value for name, value in request.headers.items()}
        signer = None
        if signature := sent.get("Authorization"):
            if not (scope := re.match(r"AWS4-HMAC-SHA256 Credential=.+?/\d{8}/([^/]*)/s3/aws4_request", signature)):
                return None
            credentials = sync(self._system.loop, self._client._request_signer._credentials.get_frozen_credentials)
            signer = S3SigV4Auth(credentials, "s3", scope[1])
        self._session = self._session or self._new_session(request.url)
        headers = {name: value for name, value in sent.items() if not _OF_ONE_REQUEST.fullmatch(name)}
        return _Template(request.url[: -len(quote(key))], headers, signer, time.monotonic())

    def _new_session(self, url: str) -> URLLib3Session:
        config = self._client.meta.config
        return URLLib3Session(
            verify=self._client._endpoint.http_session._verify,
            proxies=get_environ_proxies(url) if config.proxies is None else config.proxies,
            timeout=(config.connect_timeout, config.read_timeout),
            max_pool_connections=config.max_pool_connections,
            client_cert=config.client_cert,
            proxies_config=config.proxies_config,
        )


def _note_request(request: Any, **_: Any) -> None:
    current_reply().request = request


def _note_response(http_response: Any, **_: Any) -> None:
    current_reply().headers = http_response.headers
