"""What `show` prints: the account, the warnings and the rows."""

import json
from pathlib import Path

import pytest
from support import cli, hub_tokenizer, prepare, prose, reference, write_jsonl

import corpusmill
from corpusmill._tokenize.texts import TokenTexts
from corpusmill._tokenize.tokenizer import load_tokenizer


@pytest.mark.medium
def test_the_account_and_the_rows(bpe):
    records = [
        {"prompt": "0123456789", "completion": "çay\x1b[2J[red]"},
        {"prompt": "", "completion": ""},
    ]
    prepare(write_jsonl("in.jsonl", [*records, {"prompt": "a", "completion": ""}]), bpe)
    plain = cli("show", "corpus", "--seq-len", 18).stdout
    for line in (
        "Records     3 read, 2 stored",
        "Skipped     1 empty",
        "Left out    1 document, 1 tokens: nothing to train on",
        "Padding     0 positions",
        "Row 0: in.jsonl, line 1",
        "9«çay\\x1b[2J[red]</s>»",
    ):
        assert line in plain
    assert "\x1b" not in plain
    coloured = cli("show", "corpus", "--color", "always").stdout
    assert "\x1b[4;32mçay\\x1b[2J[red]</s>\x1b[0m" in coloured
    result = json.loads(cli("show", "corpus", "--seq-len", 18, "--json").stdout)
    assert (
        result["rows"][0]["labels"]
        == corpusmill.open("corpus").rows(18, packing="none")[0]["labels"].tolist()
    )
    assert f"Cut         {result['account']['cut']['tokens']} tokens from 1 document" in plain
    assert "Give --row 0 to 0" in cli("show", "corpus", "--row", 1, status=2).stderr


def test_masks_pairs_and_images_are_shown(bpe, wordpiece, capsys):
    Path("a.png").touch()
    corpusmill.show(prepare([{"text": "the class"}], wordpiece), mask_probability=1, seed=1)
    corpusmill.show(prepare([{"prompt": "a:", "chosen": "b", "rejected": "c"}], bpe))
    corpusmill.show(prepare([{"image": "a.png", "caption": "x"}], bpe, image_key="image"))
    shown = capsys.readouterr().out
    for text in ("[MASK]→", "Row 0 rejected", "<s>a:«c</s>»", "[a.png: 576 positions]«x</s>»"):
        assert text in shown


def warnings(corpus, **options):
    return set(corpusmill.show(corpus, quiet=True, **options)["warnings"])


def test_a_sound_corpus_has_no_warning():
    assert not warnings(
        prepare([{"text": text} for text in prose()], hub_tokenizer("openai-community/gpt2"))
    )


@pytest.mark.medium
def test_each_warning(bpe, wordpiece):
    gpt2 = hub_tokenizer("openai-community/gpt2")
    texts = [{"text": text} for text in prose()[:40]]
    chats = [{"instruction": text, "output": "yes"} for text in prose()[:40]]
    assert "doubled-bos" in warnings(prepare(texts, bpe, template="<s><s>{text}"))
    unended = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    assert warnings(prepare(chats, gpt2, chat_template=unended)) == {"no-eos"}
    corpus = prepare(chats, gpt2, chat_template="plain")
    assert warnings(corpus) == set()
    assert warnings(corpus, packing="none") == {"padding"}
    assert warnings(corpus, seq_len=32) == {"cutting"}
    assert warnings(corpus, seq_len=32, packing="concat") == {"rows-without-target"}
    assert "unknown-tokens" in warnings(prepare([{"text": "漢字 " * 50}], wordpiece))
    assert warnings(prepare([{"text": "Çağdaş ışıklarımızı söndürüyorlardı. " * 50}], gpt2)) == {
        "poor-fit"
    }


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_character_split_over_tokens_is_read_whole(request, kind):
    folder = request.getfixturevalue(kind)
    text = "çay 漢字 🙂🙂 العربية" if kind == "bpe" else " the class name"
    ids = reference(folder).encode(text.strip(), add_special_tokens=False).ids
    assert "".join(TokenTexts(load_tokenizer(str(folder))).texts(ids)) == text
