"""The rules of curation, masks and training captions, on made-up vectors and texts."""

import numpy as np
import pytest

from safelight.api.recipes.first_look import plain_prompt
from safelight.data.caption_rewriting import rewritten
from safelight.data.curation import masks, mismatches, outlines
from safelight.data.curation.classes import class_of_names
from safelight.data.curation.findings import shown_text
from safelight.data.curation.strangers import find_subject, hold_another_subject

NAMES = list(class_of_names())


def photos(*subjects, spread=0.35):
    """Unit vectors: 0.1 apart within a subject, and 0.5 between two, as SigLIP's are."""
    noise = np.random.default_rng(0).standard_normal((len(subjects), 512)) / 512**0.5
    vectors = 0.75 * np.eye(512)[0] + 0.66 * np.eye(512)[list(subjects)] + spread * noise
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("subjects", "strangers"),
    [([1] * 6, []), ([1, 1, 1, 2], [3]), ([2, *[1] * 6, 3, 4], [0, 7, 8]), ([1] * 30 + [2, 2], [30, 31])],
)
def test_strangers_do_not_hide_each_other(subjects, strangers):
    subject = find_subject(vectors := photos(*subjects))
    assert np.flatnonzero(subject.distances(vectors) > subject.limit).tolist() == strangers


def test_three_alike_are_a_second_subject_only_in_a_small_set():
    subject, strangers = find_subject((vectors := photos(*[1] * 6, 2, 2, 2))[:6]), vectors[6:]
    assert [hold_another_subject(strangers, subject, 3 / count) for count in (30, 100)] == [True, False]


def test_a_burst_does_not_make_strangers_of_the_varied_photos():
    vectors = np.concatenate([photos(*[1] * 6, spread=0.14), photos(*[1] * 10, spread=0.5)[6:]])
    assert (subject := find_subject(vectors)).distances(vectors).max() < subject.limit


@pytest.mark.parametrize("subjects", [[1, 1, 2], list(range(1, 12)), [1, 2, 3] * 5])
def test_few_or_unlike_images_have_no_subject(subjects):
    assert find_subject(photos(*subjects)) is None


@pytest.mark.parametrize(
    ("caption", "is_wrong"),
    [
        ("a photo of a sks teapot", True),
        ("Two Teddy Bears on a sofa", True),
        ("ohwx, cat, indoors", True),
        ("a painting of a cat", True),
        ("a photo of sks", False),
        ("sks sitting in a forest", False),
        ("ohwx, outdoors, tree, shirt", False),
        ("a woman with her dog", False),
        ("In this image we can see sks.", False),
    ],
)
def test_a_caption_that_fits_badly_is_wrong_if_it_names_something_else(caption, is_wrong):
    classes = np.where(np.array(NAMES) == "dog", 0.13, 0.03)
    assert mismatches.is_mismatch(mismatches.named_in(caption), 0.02, classes, 0.02) == is_wrong


def test_a_caption_of_unknown_words_is_wrong_only_beside_better_ones():
    classes, named = np.where(np.array(NAMES) == "dog", 0.13, 0.03), mismatches.named_in("eine Teekanne")
    assert [mismatches.is_mismatch(named, 0.02, classes, usual) for usual in (0.03, 0.12)] == [False, True]


def test_the_model_does_not_read_the_trigger():
    assert shown_text("sks, a sks dog\nother", "sks dog") == "a dog"
    assert shown_text("a dog", "dog") == "a dog"


@pytest.mark.parametrize(
    ("said", "trained"),
    [
        ("In this image we can see a dog on the grass.", "a sks dog on the grass."),
        (
            "In this picture I can see a brown and white color dog. In the background we can see trees.",
            "a sks dog. In the background trees.",
        ),
        ("The image shows a small, fluffy corgi puppy. There is a ball.", "a sks dog. A ball."),
        ("In the center of the image there is an old dog.", "an old sks dog."),
        ("This is a photo of a woman with her dog and a dog.", "a woman with her sks dog and a dog."),
        ("A hotdog on a dog-eared book.", "a hotdog on a dog-eared book."),
        ("A drawing of sks, the dog.", "a drawing of sks, the dog."),
        ("A dog bed with a brown dog on it.", "a dog bed with a sks dog on it."),
        ("There is no background. A dog sits.", "There is no background. A sks dog sits."),
        ("Ein Hund.", "Ein Hund."),
    ],
)
def test_openings_go_and_the_trigger_takes_the_subjects_place(said, trained):
    assert rewritten(said, "sks", "dog") == trained


def test_a_trigger_stays_text_and_may_have_the_class_word():
    assert rewritten("A dog.", r"<\1>", "dog") == r"a <\1> dog."
    assert rewritten("A dog.", "ohwx dog", "dog") == "an ohwx dog."
    assert rewritten("The image shows a dog.", None, "dog") == "a dog."


@pytest.mark.parametrize(
    ("captions", "trigger", "prompt"),
    [
        (["a dog"], "ohwx", "a photo of an ohwx dog"),
        (["a zwx puppy runs", "a zwx puppy", "a dog"], None, "a zwx puppy"),
        (["rex, outdoors", "rex, indoors"], None, "rex dog"),
        (["zwx lying on a sofa", "zwx running on a lawn"], None, "zwx dog"),
        (["a dog on a sofa with rex", "a dog on a lawn with rex"], None, "a dog with rex"),
        (["a photo of zwx, a dog, sitting", "a photo of zwx, a dog, asleep"], None, "a photo of zwx, a dog"),
        (["a dog runs", "a dog sits"], None, None),
    ],
)
def test_the_test_prompt_has_the_word_that_the_captions_teach(captions, trigger, prompt):
    assert plain_prompt(captions, trigger, "dog") == prompt


def tokens(seed, left, subject=1):
    """A square of one kind of patch on a background that all images share."""
    kinds = np.zeros((32, 32), int)
    kinds[8:20, left : left + 10] = subject
    patches = np.eye(64)[[subject, *kinds.ravel()]]
    return patches + 0.05 * np.random.default_rng(seed).standard_normal(patches.shape)


def test_the_subject_is_found_on_a_shared_background_and_a_stranger_is_doubtful():
    others = [tokens(1, 4), tokens(2, 18)]
    region = outlines.rough_region(outlines.subject_scores(tokens(0, 12), others), (256, 128))
    assert outlines.box_around(region) == pytest.approx((96, 32, 176, 80), abs=10)
    with pytest.raises(outlines.Doubtful, match="nothing that the other images share"):
        outlines.subject_scores(tokens(0, 12, subject=2), others)


def test_an_outline_is_filled_grown_and_softened_or_else_withheld():
    region, holed, elsewhere = np.zeros((3, 256, 256), bool)
    region[60:160, 60:160] = holed[64:156, 64:156] = holed[5, 5] = elsewhere[180:, 180:] = True
    holed[100:120, 100:120] = holed[130] = False
    outline = outlines.chosen_outline(np.stack([elsewhere, holed]), region)
    assert (outline[64:156, 64:156].mean(), outline[5, 5]) == (pytest.approx(1, abs=0.01), False)
    weights = masks.loss_weights(masks.mask_blob(masks.outline_png(outline), 0.2))[90]
    assert (weights[0], weights[62]) == (51, 255)
    assert 51 < weights[57] < 255
    with pytest.raises(outlines.Doubtful, match="no outline that agrees"):
        outlines.chosen_outline(elsewhere[None], region)
