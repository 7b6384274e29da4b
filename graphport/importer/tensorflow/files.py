"""Finds and parses the file of a GraphDef, a SavedModel or a checkpoint."""

import codecs
import logging
from collections.abc import Sequence
from pathlib import Path

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from graphport import formats, sources
from graphport.errors import InvalidInput, InvalidModel
from graphport.importer.tensorflow.source import Source
from graphport.schemas.tensorflow import messages
from graphport.schemas.tensorflow.mapped import without_large_tensors
from graphport.schemas.tensorflow.messages import Message

log = logging.getLogger("graphport")


def open_source(path: Path, format: str, tag: str | None = None) -> Source:
    if format == "savedmodel":
        path = saved_model_file(path)
        saved, file = _parse(path, "SavedModel")
        meta = _choose_meta_graph(saved.meta_graphs, tag)
        return Source(meta.graph_def, file, path, meta, path.parent / "variables" / "variables")
    if tag is not None:
        raise InvalidInput("Only a SavedModel has tags")
    if format == "checkpoint":
        meta, file = _parse(path, "MetaGraphDef")
        return Source(meta.graph_def, file, path, meta, path.with_suffix(""))
    return Source(*_parse(path, "GraphDef"), path)


def saved_model_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    file = _file_in(path)
    if file is not None:
        return file
    inner_models = [entry for entry in path.iterdir() if entry.is_dir() and _file_in(entry)]
    versions = [folder for folder in inner_models if folder.name.isdecimal()]
    if versions:
        newest = max(versions, key=lambda folder: (int(folder.name), folder))
        log.info("Took version %s, the highest of %d in %s", newest.name, len(versions), path)
        return saved_model_file(newest)
    graph_files = [entry for entry in path.iterdir() if entry.suffix in (".meta", ".pb")]
    names = [entry.name for entry in inner_models + graph_files]
    advice = f"; did you mean {path / max(names)}?" if names else ""
    raise InvalidModel(f"The folder holds no saved_model.pb or saved_model.pbtxt, so it is not a SavedModel{advice}")


def _file_in(folder: Path) -> Path | None:
    files = [file for file in folder.iterdir() if file.name.lower() in formats.SAVED_MODEL_FILES and file.is_file()]
    return min(files, default=None)


def _choose_meta_graph(metas: Sequence[Message], tag: str | None) -> Message:
    if not metas:
        raise InvalidModel("The SavedModel holds no graph")
    if tag is None and len(metas) == 1:
        return metas[0]
    wanted = {"serve"} if tag is None else set(tag.split(",")) - {""}
    for meta in metas:
        if set(meta.meta_info_def.tags) == wanted:
            return meta
    choices = ", ".join(repr(",".join(meta.meta_info_def.tags)) for meta in metas)
    raise InvalidInput(f"The SavedModel has no graph tagged {','.join(sorted(wanted))!r}; --tag can be {choices}")


def _parse(path: Path, kind: str) -> tuple[Message, sources.Contents]:
    """Binary or text, whatever the name says: `tf.io.write_graph` writes text to any name unless told not to."""
    formats.refuse_impostor(path)
    data = sources.read(path)
    message = getattr(messages, kind)()
    try:
        if path.suffix.lower() == ".cpb":
            from graphport.schemas.tensorflow.chunked import merge_chunked

            merge_chunked(data, message)
            return message, data
        text = _as_text(data)
        if text is None:
            message.ParseFromString(without_large_tensors(data, message.DESCRIPTOR))
        else:
            text_format.Parse(text, message, descriptor_pool=messages.pool())
    except (DecodeError, InvalidModel, UnicodeError):
        raise InvalidModel(
            f"{path.name} does not parse as a {kind}: it is truncated, or another kind of file"
        ) from None
    except text_format.ParseError as error:
        raise InvalidModel(f"{path.name} is not a {kind} in text form: {str(error)[:300]}") from None
    except RecursionError:
        raise InvalidModel(f"{path.name} is nested too deeply to parse") from None
    if kind == "GraphDef" and not message.node:
        saved_model = data[:3] == b"\x08\x01\x12" or (text or "").startswith("saved_model_schema_version")
        advice = "it is a SavedModel: give --from savedmodel" if saved_model else "--from names another format"
        raise InvalidModel(f"{path.name} holds no TensorFlow nodes; {advice}")
    return message, data


def _as_text(data: sources.Contents) -> str | None:
    if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # as PowerShell's `>` writes
        return str(data, "utf-16")
    control_characters = set(range(32)) - set(b"\t\n\r")
    return None if control_characters & set(data[:4096]) else str(data, "utf-8-sig")
