"""The caption stage, with an endpoint on loopback and with a local model."""

import socket
import subprocess
import time

import pytest
from captioners import endpoint, save_captioner
from project import flip_byte

from safelight.api.datasets.caption_files import write_captions
from safelight.api.datasets.inspection import scanned
from safelight.configs.errors import SafelightError, Stale, UserError
from safelight.store import gc
from safelight.tasks.engine.runner import run_stage
from safelight.tasks.forget import forget

KEY = "sk-0123456789-not-a-real-key"
WIDTHS = range(65, 71)


@pytest.fixture
def api(fake, monkeypatch):
    """Six images without a caption, beside four with one."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("safelight.tasks.workers.endpoint.FIRST_DELAY", 0.01)
    for width in WIDTHS:
        fake.add_image(f"w{width}.png", width, size=(width, 64))
    with endpoint() as state:
        fake.set(
            autocaption={"endpoint": state.url, "batch_size": 2, "concurrency": 2},
            captions={"trigger": "sks"},
        )
        yield state


def holds(project, text):
    files = (file for file in project.root.rglob("*") if file.is_file())
    return [file.name for file in files if text.encode() in file.read_bytes()]


def test_only_images_without_a_caption_get_one_and_only_once(fake, api):
    fake.set(dataset={"template": "art, {caption}", "caption": "unused"})
    assert "to be generated" in fake.captions()["w65.png"]
    plan, files = fake.plan(), set(fake.data.iterdir())
    assert (plan.counts("caption"), plan["train"].reason, api.asked) == ((6, 0), "follows caption", [])
    assert fake.run().counts("caption") == (6, 0)
    captions = fake.captions()
    assert (captions["w65.png"], captions["00.png"]) == (
        "sks, art, A picture 65 wide.",
        "sks, art, a red star, number 0",
    )
    assert "art, A picture 66 wide." in fake.last.items()["caption"].to_pylist()
    assert (api.keys, api.most, api.bodies[0]["model"]) == ({f"Bearer {KEY}"}, 2, "only")
    assert (holds(fake, KEY), set(fake.data.iterdir())) == ([], files)
    assert not fake.run().having("ran")

    gc.delete(store := fake.last.store, gc.garbage(store, keep=1, grace_seconds=0))
    gc.compact(store, grace_seconds=0)
    (fake.data / "w65.png").rename(fake.data / "renamed.png")
    assert fake.plan()["train"].state == "cached"
    stages = fake.run()
    assert (stages.counts("caption"), stages["train"].state, len(api.asked)) == ((0, 6), "cached", 6)
    for change in ({"prompt": "Tags."}, {"model": "other"}, {"max_new_tokens": 9}):
        assert fake.run("caption", autocaption=change).counts("caption") == (6, 0)


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (429, "answered 429"),
        (500, "answered 500"),
        ("silence", "no answer within"),
        ("hangs up", "no answer"),
        ("empty", "empty caption"),
    ],
)
def test_a_failure_is_retried_and_then_reported_by_name(fake, api, fault, told):
    fake.set(autocaption={"retries": 1, "timeout": 1})
    api.faults.update({65: [fault], 68: [fault] * 2})
    with pytest.raises(SafelightError, match=rf"\n  w68.png: the endpoint .*{told}") as raised:
        fake.run("caption")
    assert "w65" not in str(raised.value)
    assert KEY not in str(raised.value) + str(holds(fake, KEY) and KEY)
    assert fake.run("caption").counts("caption") == (1, 5)


def test_a_fault_of_the_endpoint_itself_ends_the_stage_early(fake, api):
    api.faults.update({width: [401] for width in WIDTHS})
    with pytest.raises(UserError, match=r"answered 401.*\*\*\*.*OPENAI_API_KEY"):
        fake.run("caption")
    api.faults.update({width: [500] * 9 for width in WIDTHS})
    with pytest.raises(SafelightError, match="answered 500"):
        fake.run("caption")
    assert {65, 66} <= set(api.asked) <= {65, 66, 67}
    api.models.append("second")
    with pytest.raises(UserError, match=r"autocaption\.model: the endpoint has only, second"):
        fake.run("caption")
    with socket.socket() as unheard, pytest.raises(SafelightError, match="cannot be reached"):
        unheard.bind(("127.0.0.1", 0))
        fake.run("caption", autocaption={"endpoint": f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"})


def test_a_key_in_the_recipe_is_refused_and_not_repeated(fake):
    for settings in ({"key_variable": KEY}, {"endpoint": f"http://127.0.0.1/v1?key={KEY}"}):
        with pytest.raises(UserError, match="autocaption") as raised:
            fake.plan(autocaption=settings)
        assert KEY not in str(raised.value)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_kill_loses_at_most_one_batch(fake, api, served):
    api.faults[70] = ["silence"]
    with subprocess.Popen(fake.command("run", fake.write(), "--until", "caption")) as process:
        while process.poll() is None and len(list(fake.store.glob("packs/captions/*/*.arrow"))) < 2:
            time.sleep(0.05)
        process.kill()
    assert fake.run("caption").counts("caption") == (2, 4)


def test_captions_are_written_out_only_where_no_file_is(fake, api):
    def written():
        return write_captions(scanned(fake.open(planning=True))[0])

    (fake.data / "w66.txt").write_text("")
    with pytest.raises(UserError, match="--until caption"):
        written()
    fake.run("train")
    files, notes = written()
    assert (len(files), "w66.txt" in notes[0], (fake.data / "w66.txt").read_text()) == (5, True, "")
    assert (fake.data / "w65.txt").read_text() == "A picture 65 wide.\n"
    assert fake.run("train")["train"].state == "cached"


def test_a_flow_cannot_train_without_the_captions_or_on_another_prompts(fake, api):
    session = fake.open()
    with session.running(will_train=False):
        items = run_stage(session, "scan")
        with pytest.raises(UserError, match="through `caption` first"):
            run_stage(session, "text", [items])
        captioned = run_stage(session, "caption", [run_stage(session, "select", [items], paths=["w65.png"])])
    assert api.asked == [65]
    session = fake.open(autocaption={"prompt": "Tags."})
    with session.running(will_train=False), pytest.raises(Stale, match="prompt"):
        run_stage(session, "bucket", [captioned.model_dump_json()])


def test_forget_removes_a_generated_caption(fake, api):
    fake.set(cache={"text": False})  # the stand-in's embeddings are the text itself
    fake.run()
    row = next(row for row in fake.last.items().to_pylist() if row["path"] == "w70.png")
    assert len(holds(fake, "70 wide")) >= 2
    forget(fake.last.store, [row["image"]])
    kept = [*fake.store.glob("results/export/*/*/*"), *(fake.root / "out").rglob("*")]
    assert set(holds(fake, "70 wide")) <= {file.name for file in kept}
    assert fake.run("caption").counts("caption") == (0, 5)


@pytest.mark.slow
def test_a_local_model_captions_each_image_as_it_would_alone(project):
    for seed in range(3):
        project.add_image(f"{seed}.png", seed)
    project.set(autocaption={"model": save_captioner(project.root / "vlm"), "max_new_tokens": 6})
    assert project.run("text").counts("text") == (4, 0)
    captions = project.captions()
    project.run("caption", store="other", autocaption={"batch_size": 1})
    assert project.captions(store="other") == captions
    flip_byte(project.root / "vlm/model.safetensors")
    assert project.plan().counts("caption") == (3, 0)
    with pytest.raises(UserError, match=r"autocaption\.model: .* lacks"):
        project.plan(autocaption={"model": "data"})


def test_rewriting_generates_nothing_again_and_leaves_own_captions_alone(fake, api):
    fake.run("caption")
    fake.set(autocaption={"rewrite": True, "class_word": "picture"})
    assert fake.run("caption").counts("caption") == (0, 6)
    captions = fake.captions()
    assert (captions["w65.png"], captions["00.png"]) == (
        "a sks picture 65 wide.",
        "sks, a red star, number 0",
    )
    assert fake.run("caption", captions={"trigger": "zwx"})["caption"].state == "ran"
    with pytest.raises(UserError, match="class_word is only used with rewrite"):
        fake.plan(autocaption={"rewrite": False})


def test_tags_follow_their_thresholds_with_no_further_pass(fake, api):
    from fake_worker import save_stand_ins

    def caption(**settings):
        fake.set(autocaption=settings)
        return fake.run("caption")["caption"].computed, fake.captions()["w65.png"]

    save_stand_ins(fake.root)
    assert caption(tagger="tagger") == (6, "sks, ^_^, long hair, A picture 65 wide.")
    assert caption(endpoint=None, character_threshold=0.6) == (0, "sks, rex (toy), ^_^, long hair")
    assert caption(exclude_tags=["* Hair", r"rex_\(toy\), other"]) == (0, "sks, ^_^")
    assert caption(tag_threshold=0.9) == (0, "sks")
    assert "No tag is sure enough for w65.png" in fake.run("caption").notes
    assert len(api.asked) == 6
