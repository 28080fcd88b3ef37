"""Models from the Hugging Face hub: the configs, the tokenizers, and one variant of the weights."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...configs.errors import UserError

_WEIGHTS = re.compile(
    r"(diffusion_pytorch_model|model)(?:\.(?P<before>\w+))?(?:-\d+-of-\d+)?(?:\.(?P<after>\w+))?\.safetensors"
)


def one_variant(names: Iterable[str], preferred: Sequence[str | None]) -> list[str]:
    """Of the files in a component's folder, the weights of the first variant that it has."""
    variants: dict[str | None, list[str]] = {}
    for name in sorted(names):
        if match := _WEIGHTS.fullmatch(name):
            variants.setdefault(match["before"] or match["after"], []).append(name)
    return next((variants[variant] for variant in preferred if variant in variants), [])


def variant_order(variant: str | None, *, from_hub: bool) -> tuple[str | None, ...]:
    if variant:
        return variant, None
    return ("fp16", None, "bf16") if from_hub else (None, "fp16", "bf16")


class Repository:
    """One commit of a hub repository, in the hub's own cache. Without a network, the cached commit."""

    def __init__(self, name: str, revision: str | None, setting: str) -> None:
        import huggingface_hub as hub
        from huggingface_hub import errors, utils

        utils.disable_progress_bars()
        utils.logging.set_verbosity_error()
        self._name, self._setting, self._revision = name, setting, revision
        self._online = True
        try:
            info = hub.HfApi().model_info(name, revision=revision, timeout=10)
            self.files = [sibling.rfilename for sibling in info.siblings or ()]
            first = next((file for file in ("model_index.json", "config.json") if file in self.files), None)
            if first is None:
                raise UserError(
                    f"{setting}: {name} is not in the diffusers layout. "
                    "Download its .safetensors file and give that file's path."
                )
            # By the revision's name, which the cache then remembers for when there is no network.
            self.folder = Path(hub.hf_hub_download(name, first, revision=revision)).parent
            self._commit = self.folder.name
        except errors.GatedRepoError:
            raise UserError(
                f"{setting}: {name} is gated. Accept its licence on its hub page, then run `hf auth login`."
            ) from None
        except errors.RevisionNotFoundError:
            raise UserError(
                f"model.revision: {name} has no revision {revision}. Check its spelling."
            ) from None
        except UserError:
            raise
        except Exception as error:  # the hub's client raises many kinds, not all of them its own
            self._use_cached(error)

    def _use_cached(self, error: Exception) -> None:
        import huggingface_hub as hub

        for first in ("model_index.json", "config.json"):
            path = hub.try_to_load_from_cache(self._name, first, revision=self._revision)
            if isinstance(path, str):
                self._online, self.folder = False, Path(path).parent
                self.files = [file.relative_to(self.folder).as_posix() for file in self.folder.rglob("*")]
                return
        status = getattr(getattr(error, "response", None), "status_code", None)
        why = f"the hub answers {status} for it" if status else "the hub cannot be reached"
        fix = (
            "Set model.configs to a local diffusers folder of the same family; its weights are not needed."
            if self._setting == "model.configs"
            else "Check the name, run `hf auth login` if the model is private, or give a local path."
        )
        raise UserError(f"{self._setting}: {self._name} is not on this machine, and {why}. {fix}") from None

    def names_in(self, subfolder: str) -> list[str]:
        return [file.rpartition("/")[2] for file in self.files if file.rpartition("/")[0] == subfolder]

    def fetch(self, subfolder: str, names: Iterable[str]) -> None:
        import huggingface_hub as hub

        for name in names:
            if self._online and not (self.folder / subfolder / name).exists():
                hub.hf_hub_download(self._name, name, subfolder=subfolder or None, revision=self._commit)

    def fetch_configs(self, subfolder: str) -> None:
        names = self.names_in(subfolder)
        self.fetch(subfolder, [n for n in names if n.endswith((".json", ".txt")) and ".index." not in n])
