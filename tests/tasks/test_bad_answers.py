"""A passing failure is not remembered, and a captioner's bad answer is not cached."""

import json
import threading
import time

import httpx
import pytest
from fake_worker import AUTOCAPTION, Captioner
from project import interrupt_at
from store_histories import unreadable

from safelight.configs import SafelightError
from safelight.data.autocaption import NoCaption, caption_in


@pytest.mark.parametrize("name", ["00.png", "00.txt", "side.json"])
def test_a_file_that_could_not_be_read_is_tried_again(fake, name):
    fake.add_image("side.png", 50).with_suffix(".json").write_text('{"caption": "a star"}')
    fake.set(dataset={"caption": "a fallback"})
    time.sleep(0.05)  # a file this new has no fingerprint, and would be read again anyway
    with unreadable(name):
        assert "cannot be read" in fake.run("scan").notes
    assert "cannot be read" not in fake.run("scan").notes
    assert len(fake.last.items()) == 5


@pytest.mark.parametrize(
    ("answer", "is_cut", "caption"),
    [
        ("Okay, the user wants a caption.\n</think>\n\nA red star.", False, "A red star."),
        ("<thinking>Hm.</thinking><answer>A red star.</answer>", False, "A red star."),
        ("A red star. It lies on a", True, "A red star."),
        ("一颗红星。它在", True, "一颗红星。"),
        ("1girl, solo, red hair, smile, outd", True, "1girl, solo, red hair, smile"),
        ("A sign that says I cannot help you.", False, "A sign that says I cannot help you."),
        ("I can see a red star.", False, "I can see a red star."),
    ],
)
def test_a_caption_is_taken_from_an_answer(answer, is_cut, caption):
    assert caption_in(answer, is_cut=is_cut) == caption


def reply(content, reason="stop", **message):
    return {"message": {"content": content, **message}, "finish_reason": reason}


@pytest.mark.parametrize(
    ("choice", "why"),
    [
        (reply("A photograph of a", "length"), "max_new_tokens"),
        (reply("<think>The image shows a star. It is", "length"), "on thinking"),
        (reply("Okay, the user wants a caption. I see a", "length"), "on thinking"),
        (reply(None, "length", reasoning_content="Hm."), "on thinking"),
        (reply("A", "content_filter"), "content filter"),
        (reply(None, refusal="Not this one."), "refused: Not this one"),
        (reply("I’m sorry, but I can’t help with that."), "refused"),
        (reply("I am unable to describe this image."), "refused"),
    ],
)
def test_a_bad_answer_is_named_and_asked_for_again(fake, choice, why, monkeypatch):
    fake.add_image("bare.png", 50)
    fake.set(autocaption=AUTOCAPTION)
    with monkeypatch.context() as patch:
        patch.setattr(Captioner, "_answer", lambda *_: httpx.Response(200, json={"choices": [choice]}))
        with Captioner().serving(), pytest.raises(SafelightError, match=rf"bare\.png: .*{why}"):
            fake.run("caption")
    with Captioner().serving():
        assert fake.run("caption").counts("caption") == (1, 0)


def test_an_empty_answer_is_none():
    with pytest.raises(NoCaption, match="empty"):
        caption_in("<think>Hm.</think> ", is_cut=False)


def test_a_servers_own_rules_are_followed(fake):
    refused = []

    class Strict(Captioner):
        def _answer(self, request):
            body = json.loads(request.content)
            rules = {
                "max_tokens": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
                "temperature": "Unsupported value: 'temperature' does not support 0 with this model.",
            }
            for name in (name for name in rules if name in body):
                refused.append(name)
                return httpx.Response(400, json={"error": {"message": rules[name], "param": name}})
            assert body["max_completion_tokens"] == 50
            return super()._answer(request)

    for path in fake.data.glob("*.txt"):
        path.unlink()
    with Strict().serving():
        stages = fake.run("caption", autocaption=AUTOCAPTION | {"concurrency": 1, "max_new_tokens": 50})
    assert (stages.counts("caption"), refused) == ((4, 0), ["max_tokens", "temperature"])
    assert len(fake.packs("captions")) == 1


def test_ctrl_c_leaves_a_hanging_request_and_keeps_the_answers_after_it(fake):
    released, first = threading.Event(), threading.Lock()

    class Hanging(Captioner):
        def _answer(self, request):
            if first.acquire(blocking=False):
                released.wait(120)
            return super()._answer(request)

    for path in fake.data.glob("*.txt"):
        path.unlink()
    fake.set(autocaption=AUTOCAPTION)
    with (hanging := Hanging()).serving(), pytest.raises(KeyboardInterrupt):
        fake.run("caption", listener=interrupt_at("caption", 3))
    assert hanging.asked == 3
    released.set()
    stopped = next(stage for stage in fake.outcome.stages if stage.name == "caption")
    assert sum(fake.outcome.timeline.values()) >= stopped.seconds
    with Captioner().serving():
        assert fake.run("caption").counts("caption") == (1, 3)
