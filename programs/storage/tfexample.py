"""Just enough of the tf.train.Example wire format to write one, read one and tell its layout, without protobuf."""

from __future__ import annotations

from typing import Iterator, Tuple

# For each feature: its name, its kind, and its length.
Layout = Tuple[Tuple[str, str, int], ...]

# From this size on, a single byte string counts as a packed array, and its length is given in bytes.
SMALLEST_BLOB = 256
NO_KIND = "empty"
_KINDS = {0x0A: "bytes", 0x12: "float", 0x1A: "int64"}
_CONTINUATIONS = bytes(range(128, 256))


def encode(features: dict[str, bytes | int]) -> bytes:
    entries = []
    for name, value in features.items():
        feature = _field(1, _field(1, value)) if isinstance(value, bytes) else _field(3, _field(1, _varint(value)))
        entries.append(_field(1, _field(1, name.encode()) + _field(2, feature)))
    return _field(1, b"".join(entries))


def layout(payload: bytes) -> Layout | None:
    """The features of an Example, or the context of a SequenceExample. None for any other payload."""
    features = []
    try:
        position = 0
        while position < len(payload):
            tag = payload[position]
            start, position = _span(payload, position, len(payload))
            if tag not in (0x0A, 0x12):
                return None
            while tag == 0x0A and start < position:
                if payload[start] != 0x0A:
                    return None
                entry, start = _span(payload, start, position)
                features.append(_feature(payload, entry, start))
    except (IndexError, KeyError, ValueError):
        return None
    return tuple(sorted(features)) or None


def decode(payload: bytes) -> dict[str, tuple[str, list[bytes]]]:
    """Each feature's kind and values. Numbers stay as they are on the wire: floats of four bytes, and varints."""
    features: dict[str, tuple[str, list[bytes]]] = {}
    try:
        for entry in (entry for tag, part in _fields(payload) if tag == 0x0A for _, entry in _fields(part)):
            fields = dict(_fields(entry))
            for tag, values in _fields(fields.get(0x12, b"")):
                features[fields[0x0A].decode()] = _KINDS[tag], [value for _, value in _fields(values)]
    except (LookupError, ValueError):
        return {}
    return features


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The tag and content of each field of a message."""
    position = 0
    while position < len(data):
        tag, start = data[position], position + 1
        if tag == 0x0D:  # a float that is not packed
            position = start + 4
        elif tag == 0x08:  # or an integer
            position = next((at for at in range(start, len(data)) if data[at] < 128), len(data)) + 1
        else:
            start, position = _span(data, position, len(data))
        yield tag, data[start:position]


def _feature(data: bytes, position: int, end: int) -> tuple[str, str, int]:
    name, kind, length = "", NO_KIND, 0
    while position < end:
        tag = data[position]
        start, position = _span(data, position, end)
        if tag == 0x0A:
            name = data[start:position].decode()
        elif tag != 0x12:
            raise ValueError
        elif start < position:
            kind = _KINDS[data[start]]
            length = _length(data, kind, *_span(data, start, position))
    return name, kind, length


def _length(data: bytes, kind: str, position: int, end: int) -> int:
    count = size = 0
    while position < end:
        if data[position] == 0x0A:
            start, position = _span(data, position, end)
            size = position - start
            if kind == "int64":
                count += len(data[start:position].translate(None, _CONTINUATIONS))
            else:
                count += size // 4 if kind == "float" else 1
        elif data[position] == 0x0D:  # old writers do not pack their floats
            position, count = position + 5, count + 1
        elif data[position] == 0x08:  # or their integers
            position += 1
            while data[position] > 127:
                position += 1
            position, count = position + 1, count + 1
        else:
            raise ValueError
    return size if kind == "bytes" and count == 1 and size >= SMALLEST_BLOB else count


def _span(data: bytes, position: int, limit: int) -> tuple[int, int]:
    """Where the content of the length-prefixed field at `position` starts and ends."""
    length, position, shift = data[position + 1], position + 2, 7
    if length > 127:
        length &= 127
        while data[position] > 127 and shift < 64:
            length, position, shift = length | (data[position] & 127) << shift, position + 1, shift + 7
        length, position = length | data[position] << shift, position + 1
    if position + length > limit:
        raise ValueError
    return position, position + length


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    value &= (1 << 64) - 1
    groups = []
    while value > 127:
        groups.append(value & 127 | 128)
        value >>= 7
    return bytes([*groups, value])
