"""The miniatures' tokenizers. Each has one token for each of the world's words."""

from __future__ import annotations

import collections
import itertools
import json
import string

import transformers as T
from tokenizers.pre_tokenizers import ByteLevel
from tokenizers.trainers import BpeTrainer

from safelight.demo import world

T5_TOKENS = 32
# Krea 2's pipeline counts on its template being 34 and 5 tokens long, which takes one token a word.
_TEMPLATE_WORDS = (
    "system user assistant Describe the by detailing color size texture quantity text spatial "
    "relationships objects and"
)
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n{% if not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
)
_VL_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content if message.content is string else message.content[0].text }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def clip_tokenizer(pad: str) -> T.CLIPTokenizer:
    """Byte-level BPE laid out like CLIP's ("!" first, end-of-text last), one token a world word."""
    alphabet = sorted(ByteLevel.alphabet())
    tokens = alphabet + [c + "</w>" for c in alphabet]
    words = [[*word[:-1], word[-1] + "</w>"] for word in world.WORDS]
    merges = []
    while pairs := collections.Counter(pair for word in words for pair in itertools.pairwise(word)):
        pair = pairs.most_common(1)[0][0]
        merges.append(pair)
        tokens.append("".join(pair))
        for word in words:
            for i in range(len(word) - 1):
                if tuple(word[i : i + 2]) == pair:
                    word[i : i + 2] = ["".join(pair)]
    ordered = dict.fromkeys([*tokens, "<|startoftext|>", "<|endoftext|>"])
    vocab = {token: i for i, token in enumerate(ordered)}
    return T.CLIPTokenizer(vocab=vocab, merges=merges, pad_token=pad, model_max_length=77)


def t5_tokenizer() -> T.T5Tokenizer:
    special = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0)]
    letters = [(c, -10.0) for c in "▁" + string.ascii_letters + string.digits + string.punctuation]
    vocab = special + [("▁" + word, -1.0) for word in world.WORDS] + letters
    return T.T5Tokenizer(vocab=vocab, extra_ids=0, model_max_length=T5_TOKENS)


def qwen_vl_tokenizer() -> T.Qwen2Tokenizer:
    tokenizer = qwen_tokenizer()
    tags = "vision_start", "vision_end", "image_pad", "video_pad"
    tokenizer.add_tokens([f"<|{tag}|>" for tag in tags], special_tokens=True)
    tokenizer.chat_template = _VL_CHAT_TEMPLATE
    return tokenizer


def qwen_tokenizer() -> T.Qwen2Tokenizer:
    words = [space + word for word in (*world.WORDS, *_TEMPLATE_WORDS.split()) for space in ("", " ")]
    learner = T.Qwen2Tokenizer().backend_tokenizer
    learner.train_from_iterator(words, BpeTrainer(initial_alphabet=ByteLevel.alphabet(), show_progress=False))
    model = json.loads(learner.to_str())["model"]
    vocab = {token: i for i, token in enumerate(sorted({*model["vocab"]} - {"<|endoftext|>"}))}
    tokenizer = T.Qwen2Tokenizer(vocab, list(map(tuple, model["merges"])), chat_template=_CHAT_TEMPLATE)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    return tokenizer
