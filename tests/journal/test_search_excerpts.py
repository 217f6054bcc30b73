import pytest

from callboard.journal.search_excerpts import excerpt


@pytest.mark.parametrize(
    ("texts", "search", "parts"),
    [
        (["hello", "It was\nRefunded."], "refund", ("It was ", "Refunded", ".")),
        (["a refund", "refund ORD-10423"], "1042 refund", ("", "refund", " ORD-", "10423", "")),
        (["Wo ist mein Päckchen?"], "pack", ("Wo ist mein ", "Päckchen", "?")),
        (["我的退款还没有到"], "退款", ("我的", "退款", "还没有到")),
        (["prefund"], "refund", ()),
        (["word " * 50 + "kettle" + "." * 200], "kettle", ("…" + "word " * 5, "kettle", "." * 90 + "…")),
    ],
)
def test_an_excerpt_marks_what_the_search_found(texts, search, parts):
    assert excerpt(texts, search) == parts
