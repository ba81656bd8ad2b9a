"""From what the user typed to a folder, and from a folder to its writer."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from dist_convert.errors import Refusal
from dist_convert.storage.folder import Blob, Folder, WritableFolder
from dist_convert.storage.local import LocalFolder
from dist_convert.storage.posix import PosixSink
from dist_convert.storage.remote import RemoteFolder
from dist_convert.storage.s3 import S3Folder, S3Sink
from dist_convert.storage.sink import Sink
from dist_convert.storage.stream import StreamSink
from dist_convert.storage.web import WebFolder, open_hub

SINKS: dict[type[Folder], type[Sink]] = {LocalFolder: PosixSink, S3Folder: S3Sink, RemoteFolder: StreamSink}
REMOTE_FOLDERS: dict[str, type[RemoteFolder]] = {"s3": S3Folder, "s3a": S3Folder}
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def protocol_of(location: str) -> str:
    protocol = location.partition("://")[0].lower() if "://" in location else "file"
    return "file" if protocol == "local" else protocol


def open_folder(location: str, options: Mapping[str, Any]) -> Folder:
    protocol, path = protocol_of(location), location.split("://", 1)[-1]
    if protocol == "file":
        return LocalFolder(os.path.realpath(os.path.expanduser(path)))
    if protocol in ("http", "https"):
        return WebFolder(location, tuple(options.get("headers", {}).items()))
    if protocol == "hf":
        repository, _, revision = path.rstrip("/").partition("@")
        return open_hub(repository, revision or None, options.get("token"))
    try:
        settings = json.dumps(options, sort_keys=True)
    except TypeError:
        raise Refusal("storage options must be plain JSON values, since they travel to the workers") from None
    return REMOTE_FOLDERS.get(protocol, RemoteFolder)(f"{protocol}://{path.rstrip('/')}", settings)


def open_model(location: str, options: Mapping[str, Any], revision: str | None = None) -> Folder:
    """As `open_folder`, but a name that is not on disk is a Hugging Face id."""
    if location.startswith("hf://") and "@" not in location:
        return open_hub(location.removeprefix("hf://").rstrip("/"), revision, options.get("token"))
    if _HUB_ID.fullmatch(location) and not os.path.exists(location):
        return open_hub(location, revision, options.get("token"))
    if revision:
        raise Refusal(f"--revision applies to a Hugging Face id, and {location} is not one")
    folder = open_folder(location, options)
    if isinstance(folder, LocalFolder) and not folder.path().is_dir():
        raise Refusal(f"{folder} is not a folder; give the folder that holds the model's files")
    return folder


def open_output(location: str, options: Mapping[str, Any]) -> WritableFolder:
    folder = None if protocol_of(location) == "hf" else open_folder(location, options)
    if not isinstance(folder, WritableFolder):
        raise Refusal(f"cannot write to {location}; give a folder or the URL of a bucket")
    if isinstance(folder, LocalFolder) and any(path.is_file() for path in (folder.path(), *folder.path().parents)):
        raise Refusal(f"{folder} is a file, or lies under one; the output is a folder")
    return folder


def open_file(location: str, options: Mapping[str, Any]) -> Blob:
    if protocol_of(location) in ("http", "https"):
        parts = urlsplit(location)
        path, _, name = parts.path.rpartition("/")
        parent = parts._replace(path=path).geturl()
    else:
        parent, slash, name = location.rpartition("/")
        parent = parent + slash if parent.endswith(":/") or not parent else parent
    blob = open_folder(parent or ".", options).find(name)
    if blob is None:
        raise Refusal(f"there is no file {location}")
    return blob


def contains(outer: Folder, inner: Folder) -> bool:
    """Whether one folder is the other, or lies above it."""
    if isinstance(outer, LocalFolder) and isinstance(inner, LocalFolder):
        # By identity, which sees through bind mounts and file systems that ignore letter case.
        places = [place for place in (inner.path(), *inner.path().parents) if place.exists()]
        return outer.path().exists() and any(place.samefile(outer.path()) for place in places)
    if isinstance(outer, RemoteFolder) and isinstance(inner, RemoteFolder) and type(outer.fs) is type(inner.fs):
        return f"{inner.path()}/".startswith(f"{outer.path()}/")
    return False


def holds_target(folder: Folder, blob: Blob) -> bool:
    """Whether a file is a link to one that lies directly in this folder."""
    if isinstance(folder, LocalFolder) and isinstance(blob.folder, LocalFolder):
        return blob.folder.path(blob.name).resolve().parent == folder.path()
    return False


def sink_for(folder: WritableFolder, staging: str) -> Sink:
    return SINKS[type(folder)](folder, staging)
