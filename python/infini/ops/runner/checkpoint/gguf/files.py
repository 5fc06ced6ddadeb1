"""Finds the parts of a GGUF model, and reads their headers."""

import itertools
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import DTypeLike, NDArray

from infini.ops.runner.checkpoint.hub import ModelFiles
from infini.ops.runner.checkpoint.settings import Settings
from infini.ops.runner.checkpoint.tensor_files import StoredTensor
from infini.ops.runner.errors import RunnerError

_FIRST_PART = r"-00001-of-\d{5}(?=\.gguf$)"
# Far above any model's. They keep a damaged count from running through the weights.
_MAX_STRINGS = 1 << 22
_MAX_STRING_BYTES = 1 << 24


class _Reader(gguf.GGUFReader):
    """The package's reader believes every count, and makes NumPy arrays of each element of a list,
    which takes 10 seconds for Llama 3's vocabulary. Here a list is one part of its field."""

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, *args: Any, **kwargs: Any
    ) -> NDArray[Any]:
        if (end := int(offset) + np.dtype(dtype).itemsize * int(count)) > len(self.data):
            raise ValueError(
                f"it has {len(self.data)} bytes, and its header calls for {end} or more"
            )
        return super()._get(int(offset), dtype, count, *args, **kwargs)

    def _get_str(self, offset: int) -> tuple[NDArray[np.uint64], NDArray[np.uint8]]:
        length, text = super()._get_str(offset)
        if len(text) > _MAX_STRING_BYTES:
            raise ValueError(f"it has a string of {len(text)} bytes")
        return length, text

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[Any], list[int], list[gguf.GGUFValueType]]:
        if self.endianess != gguf.GGUFEndian.LITTLE:
            raise ValueError("it is big-endian")
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack_from("<IQ", self.data.data, orig_offs)
        kind, start = gguf.GGUFValueType(kind), orig_offs + 12
        if kind == gguf.GGUFValueType.STRING:
            values, end = self._strings(start, count)
        elif kind == gguf.GGUFValueType.ARRAY or count > _MAX_STRINGS:
            raise ValueError(f"it has a list of {count} of type {kind.name}")
        else:
            numbers = self._get(start, self.gguf_scalar_to_np[kind], count)
            values, end = numbers.tolist(), start + numbers.nbytes
        return end - orig_offs, [values], [0], [gguf.GGUFValueType.ARRAY, kind]

    def _strings(self, offset: int, count: int) -> tuple[list[str], int]:
        if count > _MAX_STRINGS:
            raise ValueError(f"it has a list of {count} strings")
        data: Any = self.data.base  # The `mmap`, whose slices are plain bytes.
        length_at, texts = struct.Struct("<Q").unpack_from, []
        for _ in range(count):
            (length,) = length_at(data, offset)
            if length > _MAX_STRING_BYTES:
                raise ValueError(f"it has a string of {length} bytes")
            start, offset = offset + 8, offset + 8 + length
            texts.append(data[start:offset].decode("utf-8", "replace"))
        return texts, offset

    def _get_tensor_info_field(self, orig_offs: int) -> gguf.ReaderField:
        field = super()._get_tensor_info_field(orig_offs)
        sizes = field.parts[3]
        if not (field.name and 1 <= len(sizes) <= 4 and sizes.min() > 0 and sizes.max() < 2**31):
            raise ValueError(f"it has a tensor {field.name!r:.80} of sizes {sizes[:5].tolist()}")
        return field


def _read_header(file: Path) -> tuple[Settings, dict[str, StoredTensor]]:
    if not file.is_file():
        raise RunnerError(f"{file} is missing")
    try:
        reader = _Reader(file)
        values = {
            key: field.parts[-1] if field.types[0] == gguf.GGUFValueType.ARRAY else field.contents()
            for key, field in reader.fields.items()
        }
        in_order = sorted(reader.tensors, key=lambda tensor: tensor.data_offset)
        for first, second in itertools.pairwise(in_order):
            if first.data_offset + first.n_bytes > second.data_offset:
                raise ValueError(f"{first.name!r:.80} overlaps {second.name!r:.80}")
        if in_order and in_order[0].data_offset < reader.data_offset:
            raise ValueError(f"{in_order[0].name!r:.80} lies in the header")
    except (ValueError, KeyError, OverflowError, struct.error) as error:
        cause = ascii(str(error))[1:-1]
        raise RunnerError(
            f"{file} is truncated, damaged or not a GGUF file ({cause:.200})"
        ) from error
    return Settings(str(file), values), {
        tensor.name: StoredTensor(
            file, tensor.data_offset, tuple(tensor.shape.tolist()[::-1]), tensor.tensor_type.name
        )
        for tensor in reader.tensors
    }


def _choose(files: ModelFiles, model: str, tag: str) -> str:
    """The file that ends in `tag`, or its first part. One that is downloaded needs no network."""
    ending = re.compile(
        rf"(^|[-._/]){re.escape(tag.removesuffix('.gguf'))}({_FIRST_PART})?\.gguf$", re.I
    )
    for list_names in (files.local_names, files.all_names):
        # An `mmproj` file is a vision encoder.
        names = [name for name in list_names() if name.endswith(".gguf") and "mmproj" not in name]
        if found := list(filter(ending.search, names)):
            return min(found, key=lambda name: (len(name), name))
    raise RunnerError(
        f"{model} has no GGUF file for {tag!r}; it has {', '.join(sorted(names)) or 'none':.400}"
    )


def read_model(model: str, tag: str | None) -> tuple[Settings, dict[str, StoredTensor]]:
    """The metadata, and the tensors of all parts. `model` is a file, or with `tag` a repository."""
    fetch: Callable[[str], Path]
    if tag is None:
        path = Path(model).expanduser()
        name, fetch = path.name, path.parent.joinpath
    else:
        files = ModelFiles(model, [])
        name, fetch = _choose(files, model, tag), files.fetch
    metadata, tensors = _read_header(fetch(name))
    count = max(metadata.count("split.count", 1, minimum=0), 1)
    if metadata.count("split.no", 0, minimum=0) or (count > 1 and not re.search(_FIRST_PART, name)):
        raise RunnerError(
            f"{metadata.origin} is a part of a model: give the first, "
            f"whose name ends in -00001-of-{count:05}.gguf"
        )
    for index in range(1, count):
        part_name = re.sub(_FIRST_PART, f"-{index + 1:05}-of-{count:05}", name)
        part, more = _read_header(fetch(part_name))
        part.choice("split.no", (index,))
        if repeated := tensors.keys() & more.keys():
            raise RunnerError(f"{part.origin} repeats {min(repeated)!r:.80} of an earlier part")
        tensors |= more
    if count > 1:
        metadata.choice("split.tensors.count", (len(tensors),))
    return metadata, tensors
