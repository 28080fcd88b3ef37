"""An OpenAI-compatible endpoint on loopback, and a small captioning model with random weights."""

import base64
import contextlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from PIL import Image


@contextlib.contextmanager
def endpoint():
    """It captions an image by its width. `faults` holds, by width, what it does before it answers."""
    state = SimpleNamespace(faults={}, asked=[], keys=set(), models=["only"], busy=0, most=0, bodies=[])
    lock, state.released = threading.Lock(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def answer(self, status, content):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def do_GET(self):
            self.answer(200, {"data": [{"id": name} for name in state.models]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            url = body["messages"][0]["content"][0]["image_url"]["url"]
            width = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).width
            with lock:
                state.asked.append(width)
                state.bodies.append(body)
                state.keys.add(key := self.headers["Authorization"])
                state.busy += 1
                state.most = max(state.most, state.busy)
            fault = (state.faults.get(width) or [None]).pop(0)
            state.released.wait(30 if fault == "silence" else 0.01)
            with lock:
                state.busy -= 1
            if isinstance(fault, int):
                self.answer(fault, {"error": f"refused {key}"})
            elif fault not in ("silence", "hangs up"):
                text = " " if fault == "empty" else f"<think>hm</think>A picture\n{width} wide."
                self.answer(200, {"choices": [{"message": {"content": text}}]})

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        state.url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield state
        finally:
            state.released.set()
            server.shutdown()


def save_captioner(folder):
    """SmolVLM's architecture. Each word is a sentence, so that an answer is whole wherever it is cut."""
    import tokenizers
    import torch
    import transformers

    special = ["<pad>", "<end>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    words = {word: index for index, word in enumerate([*special, *(f"w{n}." for n in range(200))])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0."))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>", extra_special_tokens=special[2:]
    )
    sizes = {
        "size": {"longest_edge": 32},
        "max_image_size": {"longest_edge": 32},
        "do_image_splitting": False,
    }
    template = "<image> {{ messages[0].content[1].text }}"
    transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(**sizes), tokenizer, image_seq_len=4, chat_template=template
    ).save_pretrained(folder)
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    small["initializer_range"] = 1.0  # so that the answer depends on the image
    config = transformers.Idefics3Config(
        vision_config={**small, "image_size": 32, "patch_size": 8},
        text_config={
            **small,
            "model_type": "llama",
            "vocab_size": len(words),
            "eos_token_id": 1,
            "pad_token_id": 0,
        },
        image_token_id=2,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    return str(folder)
