"""A pipeline's warnings reach the client that caused them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnhub.serve.warnings import MAX_HEADER_BYTES, WARNINGS_HEADER, build_warning_headers, predict_with_warnings
from tests.synthetic.numeric import make_ramps

pytestmark = pytest.mark.xdist_group("serve")


def get_warnings(response):
    assert response.status_code == 200, response.text
    return json.loads(response.headers.get(WARNINGS_HEADER, "[]"))


def test_signals_warnings_are_in_every_response(post):
    (sequence,), _ = make_ramps(1)
    for _ in range(2):
        warnings = get_warnings(post("signals", (sequence + [1e3, 0]).tolist()))  # noqa: RUF005 (an array)
        assert ["'level' are far from" in warning for warning in warnings] == [True]
        assert get_warnings(post("signals", sequence.tolist())) == []


def test_forecast_warnings_include_table_reader(post):
    table = "T,Sunspots\n" + "".join(f"{step},{step % 7 + 40}\n" for step in range(30))
    warnings = " ".join(get_warnings(post("forecast-sunspots", table)))
    assert "Taking 'T' as the time" in warnings
    assert "looks back 264 steps" in warnings


def test_batched_items_get_only_their_own_warnings(app):
    handler, ((sequence,), _) = app.state.models["signals"].load_handler(), make_ramps(1)
    outputs = predict_with_warnings([sequence * 1e3, sequence, sequence * 1e3], handler, handler.parse_parameters({}))
    assert [bool(messages) for _, messages in outputs] == [True, False, True]


@given(st.lists(st.text() | st.text("\r\n😀é", min_size=300, max_size=400), min_size=1, max_size=8))
def test_warning_header_is_bounded_printable_json(messages):
    value = build_warning_headers(messages)[WARNINGS_HEADER]
    assert (value.isascii(), value.isprintable(), len(value) <= MAX_HEADER_BYTES) == (True, True, True)
    assert messages[0].startswith(json.loads(value)[0])
