import pytest

from callboard.journal.search_terms import words_of


def finds(sought, said):
    return set(words_of(sought)) <= set(words_of(said))


@pytest.mark.parametrize(
    ("said", "word", "other"),
    [
        ("मुझे काम चाहिए", "काम", "कीमा"),
        ("मुझे काम चाहिए", "चाहिए", "म"),
        ("バスで行きます", "ﾊﾞｽ", "パス"),
        ("バスで行きます", "バ", "ハ"),
        ("ฉันกินข้าว", "ข้าว", "ขาว"),
        ("என் பல் வலி", "பல்", "பால்"),
        ("আমার কাজ", "কাজ", "কুজ"),
        ("Это МОЙ заказ", "мой", "мои"),
        ("환불 요청", "환불", "환"),
    ],
)
def test_a_mark_that_makes_another_word_counts(said, word, other):
    assert finds(word, said) and not finds(other, said)


@pytest.mark.parametrize(
    ("marked", "plain"),
    [
        ("Crème brûlée für İpek", "creme brulee fur ipek"),
        ("Ελλάδα", "ελλαδα"),
        ("ещё за́мок", "еще замок"),
        ("hoàn tiền", "hoan tien"),
        ("שָׁלוֹם", "שלום"),
        ("كِتَاب", "كتاب"),
        ("\u2764\ufe0f", "\u2764"),
    ],
)
def test_a_mark_that_people_leave_out_does_not(marked, plain):
    assert list(words_of(marked)) == list(words_of(plain)) != []
