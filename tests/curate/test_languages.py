"""--language with a second script, and with a tokenizer that changes the text."""

import pytest
from curating import TURKISH, corpus_of, curate, dropped
from support import hub_tokenizer, refusal

SERBIAN = [
    "Moja baka svake nedelje mesi hleb i kuva supu, a posle ručka sedimo u dvorištu i pričamo.",
    "Моја бака сваке недеље меси хлеб и кува супу, а после ручка седимо у дворишту и причамо.",
]
KOREAN = (
    "할머니는 일요일마다 빵을 굽고 국을 끓이시며 점심을 먹은 뒤에는 마당에서 이야기를 나눕니다."
)
THAI = "คุณยายอบขนมปังและต้มน้ำแกงทุกวันอาทิตย์ หลังอาหารกลางวันพวกเรานั่งคุยกันที่ลานบ้าน"
CZECH = [
    "Babička každou neděli peče chléb a vaří polévku.",
    "Tento soubor nemá platný název a typ.",
]
KURDISH = "Dapîra min her yekşemê nan dipêje û piştî firavînê em li hewşê rûdinin û diaxivin."


@pytest.fixture(scope="module")
def uncased():
    hub_tokenizer(name := "google-bert/bert-base-uncased")
    return name


def test_serbian_stays_in_both_scripts_unless_one_is_named(bpe):
    corpus_of([*SERBIAN, TURKISH], bpe)
    (warning,) = curate(language="sr")["warnings"]
    assert list(dropped()) == [2]
    assert "cannot be told from Croatian" in warning
    for code, gone in (("srp_Cyrl", [0, 2]), ("sr-Latn", [1, 2])):
        curate(language=code)
        assert list(dropped()) == gone


def test_a_script_that_is_not_known_is_named(bpe):
    corpus_of([KURDISH], bpe)
    assert "ku is known only in the Arabic script" in refusal(curate, language="ku")
    assert "ku is known only in the script Arab" in refusal(curate, language="ku-Latn")
    assert "hi is known only in the script Deva" in refusal(curate, language="hin_Latn")


def test_korean_stays_although_the_tokenizer_takes_its_syllables_apart(uncased):
    corpus_of([KOREAN, KOREAN * 9, TURKISH], uncased)
    assert curate(language="ko")["warnings"] == []
    assert list(dropped()) == [2]


def test_czech_stays_although_the_tokenizer_drops_its_accents(uncased):
    corpus_of([*CZECH, "Stará mama každú nedeľu pečie chlieb a varí polievku.", TURKISH], uncased)
    (warning,) = curate(language="cs")["warnings"]
    assert list(dropped()) == [3]
    assert f"the tokenizer {uncased} drops the accents" in warning


def test_a_tokenizer_that_cannot_write_the_language_is_named(uncased):
    corpus_of([THAI], uncased)
    assert f"The tokenizer {uncased} cannot write 100%" in refusal(curate, language="th")
