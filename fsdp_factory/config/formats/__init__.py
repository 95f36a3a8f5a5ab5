"""The formats of a config file. Each reader gives the values and the line of each."""

import json
from pathlib import Path

from fsdp_factory._base.errors import PlanError
from .. import limits
from ..reading import read_small
from .document import Document, line_at
from .json_file import read_json_text
from .toml_file import read_toml_text
from .yaml_file import read_yaml_text

_READERS = {".yaml": read_yaml_text, ".yml": read_yaml_text, ".json": read_json_text, ".toml": read_toml_text}


def read_document(path: Path) -> Document:
    if (read := _READERS.get(path.suffix.lower())) is None:
        raise PlanError(f"{path} must end in one of {', '.join(_READERS)}.")
    try:
        content = read_small(path, limits.CONFIG_BYTES)
    except OSError as error:
        raise PlanError(f"cannot read {path}: {error.strerror}.") from None
    document = Document(str(path))
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        document.stop(line_at(before, len(before)), f"this is not {error.encoding} text. Save it as UTF-8")
    if text.strip():
        document.values = read(text.replace("\r\n", "\n").replace("\r", "\n"), document)
    return document
