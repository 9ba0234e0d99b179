"""A download and an upload as one would stream them with `requests`. Each returns the megabytes that it moved."""

import os
from pathlib import Path

import requests
from requests_toolbelt import MultipartEncoder  # type: ignore[import-untyped]


def download(url: str) -> int:
    with requests.get(url, stream=True) as response, Path("file.bin").open("wb") as file:
        file.writelines(response.iter_content(1 << 20))
        file.flush()
        os.fsync(file.fileno())
        return file.tell() >> 20


def upload(url: str, path: str) -> int:
    with Path(path).open("rb") as file:
        body = MultipartEncoder({"file": ("file.bin", file)})
        return int(requests.post(url, data=body, headers={"Content-Type": body.content_type}).json()["mb"])
