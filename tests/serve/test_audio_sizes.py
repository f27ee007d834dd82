import pytest

from tests.audio.sounds import encode_audio, make_syllables

SAMPLES = make_syllables(2)
WAV = encode_audio(SAMPLES)


@pytest.mark.parametrize(
    "body",
    [WAV[:40] + bytes(4) + WAV[44:], encode_audio(SAMPLES[:8000]) + encode_audio(SAMPLES[8000:])],
    ids=["size zero", "concatenated"],
)
def test_server_transcribes_all_samples(http, body):
    expected = http.post("/models/two-way", content=WAV).json()
    assert expected != http.post("/models/two-way", content=encode_audio(SAMPLES[:8000])).json()
    assert expected["text"]
    assert http.post("/models/two-way", content=body).json() == expected
