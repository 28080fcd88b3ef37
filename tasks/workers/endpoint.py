"""Asking an OpenAI-compatible endpoint for captions."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any

import httpx
import numpy as np
from PIL import Image
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt

from ...configs.data import Autocaption
from ...configs.errors import SafelightError, UserError, some
from ...configs.redaction import redacted
from ...data.autocaption import SPENT_ON_THOUGHTS, NoCaption, caption_in
from ...data.images import thumbnail_url

FIRST_DELAY = 1.0
_LONGEST_DELAY = 60.0
_TRANSIENT = (408, 409, 425, 429)


class _TryAgain(Exception):
    def __init__(self, why: str, retry_after: str = "") -> None:
        self.why, self.seconds = why, float(retry_after) if retry_after.isdecimal() else 0


def _delay(state: RetryCallState) -> float:
    failure = state.outcome.exception() if state.outcome else None
    asked = failure.seconds if isinstance(failure, _TryAgain) else 0
    return min(max(FIRST_DELAY * 2 ** (state.attempt_number - 1), asked), _LONGEST_DELAY)


class Endpoint:
    """Threads can share one. Its key is read from the environment, and only ever goes into a header."""

    def __init__(self, settings: Autocaption) -> None:
        self._settings, self._key = settings, os.environ.get(settings.key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(
                f"autocaption: {settings.key_variable} holds characters that no key has. Set it anew."
            )
        self._closed = threading.Event()
        try:
            self._client = httpx.Client(
                base_url=(settings.endpoint or "").removesuffix("/chat/completions"),
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                timeout=settings.timeout,
                limits=httpx.Limits(max_connections=settings.concurrency),
            )
        except httpx.InvalidURL as error:
            raise UserError(f"autocaption.endpoint is no valid URL ({error}). Correct it.") from None
        self._model = settings.model
        self._options = {"max_tokens": settings.max_new_tokens, "temperature": 0}

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def choose_model(self) -> None:
        """Without a name in the recipe: the only one that it lists. A server that lists none needs none."""
        names = []
        with contextlib.suppress(httpx.HTTPError, ValueError, LookupError, TypeError, RecursionError):
            names = (
                [] if self._model else [str(each["id"]) for each in self._client.get("models").json()["data"]]
            )
        if len(names) > 1:
            raise UserError(f"autocaption.model: the endpoint has {some(names, 8)}. Name the one to use.")
        self._model = self._model or next(iter(names), None)

    def _told(self, response: httpx.Response) -> str:
        text = response.text.replace(self._key, "***") if self._key else response.text
        return f"answered {response.status_code} {redacted(' '.join(text[:2000].split()))[:200]}".strip()

    def _post(self, body: dict[str, Any]) -> httpx.Response:
        """OpenAI's newer models refuse `max_tokens`, and any temperature. Their answer says which."""
        options = self._options
        response = self._client.post("chat/completions", json=body | options)
        allowed = dict(options)
        if (
            response.status_code == 400
            and "max_completion_tokens" in response.text
            and "max_tokens" in options
        ):
            allowed["max_completion_tokens"] = allowed.pop("max_tokens")
        elif response.status_code == 400 and "temperature" in response.text:
            allowed.pop("temperature", None)
        if allowed == options:
            return response
        self._options = allowed
        return self._post(body)

    def caption(self, image: Image.Image) -> str:
        settings = self._settings
        picture = {
            "type": "image_url",
            "image_url": {"url": thumbnail_url(np.asarray(image), max(image.size))},
        }
        body = {
            **({"model": self._model} if self._model else {}),
            "messages": [{"role": "user", "content": [picture, {"type": "text", "text": settings.prompt}]}],
        }
        retrying = Retrying(
            retry=retry_if_exception_type(_TryAgain),
            wait=_delay,
            sleep=self._sleep,
            stop=stop_after_attempt(settings.retries + 1),
            reraise=True,
        )
        try:
            return retrying(self._ask, body)
        except _TryAgain as failure:
            if isinstance(error := failure.__cause__, httpx.ConnectError | httpx.ConnectTimeout):
                raise SafelightError(
                    f"autocaption.endpoint: {settings.endpoint} cannot be reached "
                    f"({redacted(str(error))}). Start the server, or correct the URL."
                ) from None
            raise NoCaption(failure.why) from None

    def _sleep(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise NoCaption("was not asked again")

    def _ask(self, body: dict[str, Any]) -> str:
        try:
            response = self._post(body)
        except httpx.TimeoutException as error:
            raise _TryAgain(f"gave no answer within {self._settings.timeout:g} s") from error
        except httpx.RequestError as error:
            raise _TryAgain("gave no answer") from error
        if response.is_success and (text := _caption_in(response)):
            return text
        why = "gave an empty caption" if response.is_success else self._refusal(response)
        raise _TryAgain(why, response.headers.get("Retry-After", ""))

    def _refusal(self, response: httpx.Response) -> str:
        """Why it failed, if another try could do better."""
        status, settings = response.status_code, self._settings
        if status in _TRANSIENT or response.is_server_error:
            return self._told(response)
        if status in (400, 413, 415, 422):  # perhaps this image alone
            raise NoCaption(self._told(response))
        fix = "Check the URL, which usually ends in /v1, and autocaption.model"
        if status in (401, 403):
            fix = f"Put its key in the environment variable {settings.key_variable}"
        raise UserError(f"autocaption.endpoint: {settings.endpoint} {self._told(response)}. {fix}.")


def _caption_in(response: httpx.Response) -> str:
    """Empty where another try could do better."""
    try:
        choice = response.json()["choices"][0]
        message, reason = choice["message"], choice.get("finish_reason")
        content: Any = message.get("content") or ""
        text = content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return ""
    if reason == "content_filter":
        raise NoCaption("stopped its answer with a content filter")
    if refusal := message.get("refusal"):
        raise NoCaption(f"refused: {str(refusal)[:100]}")
    if reason == "length" and not text.strip():  # the server keeps the thoughts apart, or to itself
        raise NoCaption(SPENT_ON_THOUGHTS)
    is_broken_off = reason in ("abort", "error")
    return caption_in(text, is_cut=reason == "length") if text.strip() and not is_broken_off else ""
