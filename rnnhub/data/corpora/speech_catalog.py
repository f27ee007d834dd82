"""The catalog's speech corpora."""

import dataclasses

from rnnhub.data.corpora import spoken
from rnnhub.data.corpora.entry import Corpus, GitHubSource, OpenSlrSource

_OPUS_NOTE = (
    "The bundled models were trained and scored on a copy re-encoded as Opus, which is lossy; a download is not."
)
_VALIDATION_READERS = (
    *(84, 174, 422, 777, 1673, 1988, 2035, 2078, 2412, 2428),
    *(2902, 3170, 3536, 3853, 5536, 5895, 6241, 6319, 7850, 7976),
)

_LIBRISPEECH_960 = Corpus(
    name="librispeech_960",
    title="LibriSpeech, 960 hours",
    language="en",
    credit="Panayotov et al. 2015; LibriVox's readers",
    terms="CC BY 4.0.",
    license="cc-by-4.0",
    hub_id="librispeech_asr",
    notes="Training is train-clean-100, train-clean-360 and train-other-500; validation is dev-clean, test test-clean.",
    source=OpenSlrSource(
        tuple(
            f"12/{name}.tar.gz"
            for name in ("dev-clean", "test-clean", "train-clean-100", "train-clean-360", "train-other-500")
        )
    ),
)

SPEECH_CORPORA = [
    Corpus(
        name="an4",
        title="AN4, spelled names, addresses and numbers",
        language="en",
        credit="Carnegie Mellon University; Acero 1993",
        terms="Free for any purpose, under a BSD-style licence whose notice must stay with the data.",
        license="other",
        notes="Test is the usual 130 utterances, and validation is every tenth training speaker. "
        f"No speaker is in two splits. {_OPUS_NOTE}",
        source=GitHubSource("cmusphinx/an4", "b567d132f43304e70a2b2eca6077f22255311812", None),
        prepare=spoken.prepare_an4,
    ),
    Corpus(
        name="speech_commands",
        title="Speech Commands, nine words",
        language="en",
        credit="Warden 2017",
        terms="This subset states no licence; the data set's own README states CC BY 4.0.",
        license="cc-by-4.0",
        hub_id="speech_commands",
        notes="A subset with only zero, one, five, eight, up, down, left, right and go. It is split by the data set's "
        f"own hash of the speaker, but its test split is not the official one. {_OPUS_NOTE} "
        "That copy also leaves out 76 of the 5,000 clips.",
        source=GitHubSource(
            "anshulgupta0803/isolated-speech-commands", "ca8c2c8140f9866f9bb5e02c4c54b9aceb7d24ec", None
        ),
        prepare=spoken.prepare_speech_commands,
    ),
    Corpus(
        name="fsdd",
        title="Free Spoken Digit Dataset",
        language="en",
        credit="Zohar Jackson and contributors",
        terms="CC BY-SA 4.0.",
        license="cc-by-sa-4.0",
        notes="Tightly trimmed digits at 8 kHz. Test is takes 0 to 4, and validation takes 5 to 9. All six speakers "
        f"are in every split, so a score says nothing of new voices unless a speaker is held out. {_OPUS_NOTE}",
        source=GitHubSource("Jakobovski/free-spoken-digit-dataset", "26eb9aaf76e81b692f806f9140c2d2777410d7a1", None),
        prepare=spoken.prepare_fsdd,
    ),
    dataclasses.replace(
        _LIBRISPEECH_960,
        name="librispeech",
        title="LibriSpeech, five hours",
        notes="Training is Mini LibriSpeech's train-clean-5. Validation and test each have 20 of dev-clean's 40 "
        f"speakers, so scores cannot be compared with published ones. {_OPUS_NOTE} "
        "That copy has 12 utterances of each validation and test speaker, and a download has them all.",
        source=OpenSlrSource(
            ("31/train-clean-5.tar.gz", "12/dev-clean.tar.gz"),
            moves={
                **{f"dev-clean/{reader}": f"validation/{reader}" for reader in _VALIDATION_READERS},
                "dev-clean": "test",
            },
        ),
    ),
    _LIBRISPEECH_960,
]
