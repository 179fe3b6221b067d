"""Finds damaged video packets from their framing, which is much faster than decoding them."""

_ZERO_RUN = bytes(256)
"""An interrupted download leaves runs of zeros, which entropy-coded data does not contain."""
_START_CODES = (b"\0\0\0\1", b"\0\0\1\x09")


def is_packet_suspect(codec: str, payload: bytes) -> bool:
    """Return whether ``payload`` seems damaged. Only decoding can confirm it, and other codecs are never suspect."""
    if codec in ("h264", "hevc"):
        return _ZERO_RUN in payload or not (payload.startswith(_START_CODES) or _has_valid_nal_units(payload))
    if codec == "av1":
        return _ZERO_RUN in payload or not _has_valid_obus(payload)
    return False


def _has_valid_nal_units(payload: bytes) -> bool:
    """Return whether ``payload`` is a sequence of NAL units, each after its 4-byte length."""
    offset = 0
    while offset < len(payload):
        unit_size = int.from_bytes(payload[offset : offset + 4])
        if not unit_size:
            return False
        offset += 4 + unit_size
    return offset == len(payload)


def _has_valid_obus(payload: bytes) -> bool:
    """Return whether ``payload`` is a sequence of AV1 open bitstream units, each with its size field."""
    offset = 0
    while offset < len(payload):
        header = payload[offset]
        if header & 0b1000_0011 != 0b0000_0010:  # the forbidden bit, has_size_field and the reserved bit
            return False
        offset += 2 if header & 0b100 else 1  # the extension flag adds a byte
        unit_size = 0
        for byte_index, byte in enumerate(payload[offset : offset + 8]):  # LEB128
            unit_size |= (byte & 0x7F) << 7 * byte_index
            offset += 1
            if byte < 0x80:
                break
        offset += unit_size
    return offset == len(payload)
