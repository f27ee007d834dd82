"""File corruption that preserves the file size."""


def zero_block(path, start=None, size=512):
    """Overwrite `size` bytes with zeros at offset `start`, which defaults to the middle of the file."""
    content = bytearray(path.read_bytes())
    start = len(content) // 2 if start is None else start
    content[start : start + size] = bytes(len(content[start : start + size]))
    path.write_bytes(content)
