import json
import shutil
import unicodedata

import pytest
import torch
import transformers
from project import same

from safelight.configs import UserError
from safelight.configs.data import Captions
from safelight.data.captions import cached_variants

TEXT = "a café “crème”, naïve"


def test_encodings_give_one_text_and_one_key(project):
    forms = [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        f"{TEXT}\r\n".encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
        TEXT.encode("cp1252"),
        TEXT.encode("utf-16-le"),
    ]
    for index, raw in enumerate(forms):
        project.add_image(f"{index}.png", index).with_suffix(".txt").write_bytes(raw)
    assert list(project.captions().values()) == [TEXT] * 7
    problems = project.problems()
    assert list(problems) == ["5.png", "6.png"]
    assert "Windows-1252" in problems["5.png"]
    assert project.run("text").counts("text") == (2, 0)  # it, and the empty caption


def test_a_terminals_colour_codes_are_pointed_out(filled):
    filled.add_image("pasted.png", 9, "\x1b[32ma star\x1b[0m")
    assert filled.problems() == {"pasted.png": "has the control character U+001B in its caption; remove it"}


def test_suffixes_lines_and_empty_files(project):
    files = {"a.txt": "one", "b.TXT": "two", "c.caption": "three", "d.txt": "first\nsecond\n", "e.txt": ""}
    for seed, (name, text) in enumerate(files.items()):
        project.add_image(f"{name[0]}.png", seed)
        (project.data / name).write_text(text)
    assert list(project.captions().values()) == ["one", "two", "three", "first second", ""]
    assert "empty caption" in project.problems()["e.png"]
    assert list(project.captions(dataset={"lines": "first", "caption": "else"}).values())[3:] == [
        "first",
        "else",
    ]


def test_no_caption_and_no_fallback_is_an_error(filled):
    filled.add_image("bare.png", 9)
    with pytest.raises(UserError, match=r"no caption for bare\.png.*caption = "):
        filled.run()
    assert filled.captions(captions={"trigger": "sks"})["bare.png"] == "sks"


def test_limits(filled):
    (filled.data / "00.txt").write_text("x" * 30_000)
    (filled.data / "01.txt").write_text("x" * 2**21)
    problems = filled.problems()
    assert "20,000 characters" in problems["00.png"]
    assert "limit of 1 MiB" in problems["01.png"]


def test_long_captions_are_chunked_and_what_is_cut_is_counted(project):
    lengths = [75, 76, 151, 300]
    for length in lengths:
        project.add_image(f"{length:03d}.png", length, "red " * length)
    project.add_image("other.png", 0, "red " * 150 + "blue")
    assert [item["tokens"] for item in project.inspect()["items"]] == [*lengths, 151]
    assert "the last 75 pass captions.max_tokens" in project.problems()["300.png"]
    assert "1 of the captions pass captions.max_tokens = 225, and lose 75 tokens" in project.run("text").notes
    context = project.context()
    states = [
        context.reader("text").read(context.text_keys.of(e.item.caption))["states"] for e in context.dataset
    ]
    assert [len(state) for state in states] == [77, 154, 231, 231, 231]
    assert (states[2][:154] == states[4][:154]).all()
    assert (states[2][154:] != states[4][154:]).any()
    assert project.run("text", captions={"max_tokens": 300}).counts("text") == (1, 5)


def test_a_batch_pads_short_captions_with_the_empty_chunk(project):
    project.add_image("a.png", 0, "a star")
    project.add_image("b.png", 1, "red " * 80)
    project.run("text", train={"batch_size": 2})
    (batch,), context = project.batches(1), project.context()
    empty = torch.from_numpy(context.reader("text").read(context.text_keys.of(""))["states"])
    assert sum(states[77:].equal(empty) for states in batch["prompt_embeds"]) == 1


@pytest.mark.parametrize("layout", ["tokenizer.json", "vocab.json"])
def test_token_ids_are_those_of_transformers(filled, layout):
    model = filled.own_model()
    for folder in (model / "tokenizer", model / "tokenizer_2") if layout == "vocab.json" else ():
        saved = json.loads((folder / "tokenizer.json").read_text())["model"]
        (folder / "vocab.json").write_text(json.dumps(saved["vocab"]))
        (folder / "merges.txt").write_text(
            "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in saved["merges"])
        )
        shutil.move(folder / "tokenizer.json", filled.root / "unused")
    session = filled.open()
    ours = session.model.family.text(session.model, session.recipe)
    for index, name in enumerate(["tokenizer", "tokenizer_2"]):
        theirs = transformers.CLIPTokenizer.from_pretrained(model / name)
        for text in ("", "A Red STAR!! it's 42", TEXT, "猫 🙂 <b>(x:1.2)"):
            assert ours.encode(text).ids[index, 0].tolist() == theirs(text, padding="max_length").input_ids


def test_shuffle_keeps_leading_tags_and_the_trigger():
    settings = Captions(shuffle=True, keep_tags=1, trigger="sks", variants=20)
    variants = cached_variants("first, a, b, c, d", settings, False)
    assert len(variants) > 5
    assert all(
        text.startswith("sks, first, ") and sorted(text.split(", ")[2:]) == list("abcd") for text in variants
    )
    assert not any("sks" in text for text in cached_variants("a dog, grass", settings, True))
    thinned = Captions(tag_dropout=1, keep_tags=1, trigger="sks")
    assert cached_variants("first, a, the sks dog, b", thinned, False) == {"first, the sks dog"}


def test_variants_and_dropout_work_from_the_cache(project):
    project.add_image("a.png", 0, "red, star, blue core, white background")
    project.set(captions={"shuffle": True, "tag_dropout": 0.2, "variants": 4, "dropout": 0.2})
    assert project.run("text").counts("text") == (5, 0)
    assert len({batch["prompt_embeds"].numpy().tobytes() for batch in project.batches(60)}) == 5


@pytest.mark.slow
def test_full_dropout_drops_every_caption_and_encodes_none(filled):
    filled.run("text")
    assert not same(*[{"states": batch["prompt_embeds"]} for batch in filled.batches(2)])
    stages = filled.run("train", captions={"dropout": 1})
    assert stages.having("ran") == ["train"]
    context = filled.context()
    empty = torch.from_numpy(context.reader("text").read(context.text_keys.of(""))["states"])
    assert all(batch["prompt_embeds"][0].equal(empty) for batch in filled.batches())


def test_the_cache_is_skipped_with_the_reason(filled):
    assert "training the text encoders" in filled.plan(method={"text_encoders": True})["text"].reason
    assert filled.plan(cache={"text": False})["text"].state == "skipped"
