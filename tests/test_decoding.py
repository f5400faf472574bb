from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tropism.decoding import decode

quick = settings(derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow])
texts = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"))


@given(texts, st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]))
@quick
def test_text_with_a_byte_order_mark_is_read_back(text, encoding):
    assert decode(f"\ufeff{text}".encode(encoding)) == text


@given(texts)
@example("Ã©\x1a")
@quick
def test_utf_8_is_never_taken_for_something_else(text):
    assert decode(text.encode()) == text


@given(texts, st.sampled_from(["utf-16-le", "utf-16-be"]))
@quick
def test_utf_16_needs_no_mark_when_it_starts_in_ascii(text, encoding):
    assert decode(f"a:{text}".encode(encoding)) == f"a:{text}"


@given(st.text("ab01,;: \n", max_size=20), st.sampled_from("µ°é€\xa0"), st.text("ab01,;: \n\x1a", max_size=20))
@quick
def test_one_windows_character_among_ascii_is_read_back(before, character, after):
    assert decode((text := before + character + after).encode("cp1252")) == text


def test_a_comment_in_another_encoding_leaves_the_rest_readable():
    assert decode("# 学習率、小さめ。\nlr: 1\n".encode("shift-jis")).endswith("\nlr: 1\n")
