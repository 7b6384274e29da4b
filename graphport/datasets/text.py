"""Text, turned into the ids, mask and segment numbers that a transformer takes."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from graphport.datasets.columns import Lazy
from graphport.errors import InvalidInput
from graphport.ir import Array, Port

Text = str | tuple[str, str]

_USUAL_LIMIT = 512  # tokens
_CHUNK = 1024  # texts

_log = logging.getLogger("graphport")


class Tokens(Lazy):
    """A sequence for each sample, padded as the batch is made."""

    def __init__(self, flat: Array, lengths: Array, filler: int, port: Port, is_ragged: bool) -> None:
        assert port.dtype is not None and port.shape is not None
        self._flat = flat
        self._lengths = lengths
        self._starts = np.cumsum(lengths) - lengths
        self._filler = filler
        fixed = port.shape[1]
        self._is_ragged = is_ragged and not isinstance(fixed, int)
        width = fixed if isinstance(fixed, int) else int(lengths.max())
        super().__init__((len(lengths), width), port.dtype)

    def __getitem__(self, rows: Array) -> Array:
        positions = np.arange(self.shape[1])
        is_token = positions < self._lengths[rows, None]
        padded = np.full(is_token.shape, self._filler, self.dtype)
        padded[is_token] = self._flat[(self._starts[rows, None] + positions)[is_token]]
        return padded

    def batches(self, size: int) -> Iterator[Array]:
        for start, batch in zip(itertools.count(0, size), super().batches(size)):
            yield batch[:, : self._lengths[start : start + size].max()] if self._is_ragged else batch


def tokenized(texts: Sequence[Text], tokenizer: str, ports: Sequence[Port], is_ragged: bool) -> dict[str, Tokens]:
    """`tokenizer` is the text of a tokenizer.json. With `is_ragged`, consecutive batches may differ in width."""
    guessed = {port.name: _role(port) for port in ports}
    roles = {name: role for name, role in guessed.items() if role}
    if list(roles.values()).count("ids") != 1:
        raise InvalidInput(f"No input is clearly for token ids; the model takes {'; '.join(map(str, ports))}")
    fixed = [port.shape[1] for port in ports if port.name in roles and port.shape and isinstance(port.shape[1], int)]
    ids, segments, lengths, pad_id = _encoded(texts, tokenizer, min(fixed, default=None))
    sequences = {"ids": (ids, pad_id), "mask": (np.ones_like(ids), 0), "segments": (segments, 0)}
    if "positions" in roles.values():
        sequences["positions"] = np.concatenate(list(map(np.arange, lengths))), 0
    is_ragged = is_ragged and "mask" in roles.values()
    found = {}
    for port in ports:
        if port.name in roles:
            flat, filler = sequences[roles[port.name]]
            found[port.name] = Tokens(flat, lengths, filler, port, is_ragged)
    return found


def _role(port: Port) -> str | None:
    name = port.name.lower()
    if port.dtype is None or port.dtype.kind == "O" or len(port.shape or ()) != 2:
        return None
    if "mask" in name:
        return "mask"
    if "type" in name or "segment" in name:
        return "segments"
    if "position" in name:
        return "positions"
    return "ids" if "label" not in name and (port.dtype.kind in "iu" or "id" in name or "input" in name) else None


def _encoded(texts: Sequence[Text], source: str, limit: int | None) -> tuple[Array, Array, Array, int]:
    """All ids and all segment numbers end to end, each text's length, and the id that pads."""
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_str(source)
        compiled = tokenizer.compile()
    except Exception as error:  # it raises the base class
        raise InvalidInput(f"The tokenizer is not a tokenizer.json of Hugging Face's: {error}") from None
    limit = limit or (tokenizer.truncation.max_length if tokenizer.truncation else _USUAL_LIMIT)
    ids = list[Array]()
    segments = list[Array]()
    for start in range(0, len(texts), _CHUNK):
        chunk = list(texts[start : start + _CHUNK])
        try:
            encodings = compiled.encode_batch(chunk, padding=None, truncation=tokenizers.Truncation(limit))
        except Exception as error:
            raise InvalidInput(f"The tokenizer cannot encode the text: {error}") from None
        ids += [np.array(encoding.ids, np.int32) for encoding in encodings]
        segments += [np.array(encoding.type_ids, np.int8) for encoding in encodings]
    lengths = np.array(list(map(len, ids)))
    if cut := np.count_nonzero(lengths >= limit):
        _log.info("%d of the %d texts reach the limit of %d tokens, and end there", cut, len(texts), limit)
    fillers = [tokenizer.padding.pad_id] if tokenizer.padding else map(compiled.token_to_id, ("[PAD]", "<pad>"))
    pad_id = next((filler for filler in fillers if filler is not None), 0)
    return np.concatenate(ids), np.concatenate(segments), lengths, pad_id
