import pytest
from hypothesis import given
from hypothesis import strategies as st

from ingle.base.errors import InvalidRequestError
from ingle.text.stops import StopScanner


def test_a_stop_across_pieces():
    scanner = StopScanner(["HALT"])
    assert [scanner.push(piece) for piece in ("go H", "AL", "T now", "more")] == ["go ", "", "", ""]
    assert (scanner.matched, scanner.finish()) == ("HALT", "")


def test_a_stop_that_never_completes_is_given_back():
    scanner = StopScanner(["HALT"])
    assert [scanner.push("go H"), scanner.push("AL"), scanner.finish(), scanner.matched] == ["go ", "", "HAL", None]


def test_an_empty_stop_is_refused():
    with pytest.raises(InvalidRequestError):
        StopScanner([""])


@given(
    st.lists(st.text("abc", max_size=5)), st.lists(st.text("abc", min_size=1, max_size=5), max_size=3), st.booleans()
)
def test_any_pieces_give_what_reading_by_characters_gives(pieces, stops, include):
    text = "".join(pieces)
    hits = ((end, s) for end in range(len(text) + 1) for s in sorted(stops, key=len)[::-1] if text[:end].endswith(s))
    end, stop = next(hits, (len(text), None))
    scanner = StopScanner(stops, include)
    assert "".join(map(scanner.push, pieces)) + scanner.finish() == text[: end if include else end - len(stop or "")]
    assert scanner.matched == stop
