"""The coercion and the limits of call options over HTTP."""

import numpy as np
import pytest

import rnnhub
from rnnhub.tasks.speech.handler import SpeechHandler
from tests.serve.clients import WAV, encode_base64

pytestmark = pytest.mark.xdist_group("serve")


@pytest.mark.parametrize("top_k", [1.0, "1"])
def test_top_k_is_coerced_like_other_integers(post, top_k):
    response = post("sentiment-en", "Wonderful!", top_k=top_k)
    assert [label["label"] for label in response.json()[0]] == ["positive"]


def test_top_k_accepts_numpy_integer():
    assert len(rnnhub.pipeline("sentiment-en")("Wonderful!", top_k=np.int64(2))) == 2


@pytest.mark.parametrize("top_k", [0, 1.5, "all", [1]])
def test_top_k_rejects_other_values(post, top_k):
    assert "top_k must be a positive integer" in post("sentiment-en", "Wonderful!", top_k=top_k).json()["error"]


def test_beam_margin_is_limited(post):
    response = post("two-way", encode_base64(WAV), num_beams=32, beam_margin=1000)
    assert "parameters.beam_margin exceeds the server's limit of 20" in response.json()["error"]
    assert SpeechHandler.build_parameters_schema()["properties"]["beam_margin"]["maximum"] == 20
