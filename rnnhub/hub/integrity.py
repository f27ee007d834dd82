"""Consistency checks between the files of a model directory."""

from rnnhub.hub.manifest import CONFIG_NAME, TOKENIZER_NAME, Manifest
from rnnhub.hub.serialization import WeightLayout
from rnnhub.text.tokenizer import Tokenizer
from rnnhub.utils.errors import RnnhubError


def check_weight_layout(expected: WeightLayout, actual: WeightLayout) -> None:
    for name in sorted(expected | actual):
        if expected.get(name) != actual.get(name):
            raise RnnhubError(
                f"Its files do not belong together: {' '.join(name.split()):.200} should be "
                f"{expected.get(name, 'absent')}, but is {actual.get(name, 'absent')}."
            )


def verify_checksums(manifest: Manifest, contents: dict[str, bytes]) -> None:
    for name, content in contents.items():
        if not manifest.verify_checksum(name, content):
            raise RnnhubError(
                f"Its files do not belong together: {name} is damaged, or is not the one that was saved with "
                f"{CONFIG_NAME}. If you changed it on purpose, remove it from that file's checksums."
            )


def check_tokenizer(tokenizer: Tokenizer) -> None:
    """Reject settings that `tokenizers` would apply unchecked, such as padding each text to a billion tokens."""
    backend = tokenizer.backend
    if backend.padding or backend.truncation or backend.post_processor:
        raise RnnhubError(f"{TOKENIZER_NAME} pads, truncates or post-processes texts, which rnnhub does not support.")
