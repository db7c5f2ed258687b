"""The container of a model file: a NumPy ``.npz`` archive with a JSON header."""

from __future__ import annotations

import json
import math
import os
import zipfile
from typing import Any, BinaryIO

import numpy as np
from jaxtyping import Shaped

from bayesgauss.io.atomic import open_atomic

type Arrays = dict[str, Shaped[np.ndarray, "..."]]


def write_archive(path: str | os.PathLike[str], header: dict[str, Any], arrays: Arrays) -> None:
    text = np.bytes_(json.dumps(header, allow_nan=False))
    with open_atomic(path) as file:
        np.savez(file, header=text, allow_pickle=False, **arrays)


def read_archive(file: BinaryIO) -> tuple[dict[str, Any], Arrays]:
    """Return the header and the arrays, which take no more memory than the file has bytes."""
    file_size = file.seek(0, os.SEEK_END)
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            raise ValueError("it has a compressed member")
        if sum(member.file_size for member in members) > file_size:
            raise ValueError("its members declare more bytes than it has")
        arrays = {
            member.filename.removesuffix(".npy"): _read_member(archive, member)
            for member in members
        }
    return json.loads(arrays.pop("header").item()), arrays


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Shaped[np.ndarray, "..."]:
    with archive.open(member) as stream:
        if np.lib.format.read_magic(stream) != (1, 0):
            raise ValueError(f"{member.filename} is not in version 1.0 of NumPy's format")
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        # With an exact size the array is read to the member's end, where its checksum is verified.
        if math.prod(shape) * max(1, dtype.itemsize) != member.file_size - stream.tell():
            raise ValueError(f"{member.filename} declares the shape {shape}, which it lacks")
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)
