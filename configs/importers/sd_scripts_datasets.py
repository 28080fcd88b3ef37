"""The datasets and sample prompts of an import."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

from ..data import ALPHA
from ..errors import UserError
from .common import Find, put_resolutions
from .reading import prompt_lines, read_tables, sample_prompts
from .report import ImportReport
from .sd_scripts_options import SHARED_BY_DATASETS
from .values import extension, location, sides, whole

_OF_A_SUBSET = """conditioning_data_dir alpha_mask masked_loss caption_extension caption_prefix
caption_suffix enable_wildcard""".split()


def _subsets(report: ImportReport, find: Find) -> list[dict[str, Any]]:
    given = {name: report.options.pop(name) for name in _OF_A_SUBSET if name in report.options}
    if file := report.take("dataset_config", "datasets"):
        tables = read_tables(find(file))
        for option in ("train_data_dir", "reg_data_dir", "in_json"):
            report.skip(option, "the dataset's file overrides it")
        if not isinstance(tables.get("datasets", []), list):
            raise UserError(f"{file} is no dataset file of sd-scripts, which has [[datasets]].")
        return [
            {
                **given,
                **tables.get("general", {}),
                **{n: v for n, v in dataset.items() if n != "subsets"},
                **subset,
            }
            for dataset in tables.get("datasets", [])
            for subset in dataset.get("subsets", [])
        ]
    folder = report.take("train_data_dir", "datasets.path")
    extras = {
        "metadata_file": report.take("in_json", "datasets.path"),
        "num_repeats": report.take("dataset_repeats", "datasets.repeats"),
    }
    subsets = [{**given, "image_dir": folder, **{n: v for n, v in extras.items() if v}}] if folder else []
    report.options |= (
        {} if folder else {name: value for name, value in given.items() if name != "caption_extension"}
    )
    if folder := report.take("reg_data_dir", "prior.path"):
        named = [path.name.partition("_")[2] for path in sorted(find(folder).glob("[0-9]*_*"))]
        subsets.append({"image_dir": folder, "is_reg": True, "class_tokens": named[0] if named else None})
    return subsets


def _dataset(subset: ImportReport, needs_control: bool, is_listed: bool) -> dict[str, Any]:
    folder = subset.take("image_dir", "datasets.path")
    metadata = subset.take("metadata_file", "datasets.path")
    if not (folder or metadata):
        raise UserError("A subset in the dataset's file has no image_dir. Add one.")
    subset.settings.update(path=location(metadata or folder), lines="first")
    if subset.is_on("enable_wildcard", "datasets.lines"):
        subset.settings["lines"] = "alternatives"
        subset.unsupported["{a|b} in captions"] = "only whole lines are alternatives"
    if is_listed and not metadata and re.search(r"(^|/)\d+_[^/]*/?$", subset.settings["path"]):
        subset.settings["format"] = "folder"  # with a dataset's file, the number in the name does not count
    if metadata and folder:
        subset.settings["images"] = location(folder)
    subset.carry("num_repeats", "repeats", whole)
    subset.carry("class_tokens", "caption", str)
    masked = subset.is_on("masked_loss", "datasets.mask")
    if masked or needs_control:
        subset.carry("conditioning_data_dir", "control" if needs_control else "mask", location)
    subset.carry("alpha_mask", "mask", lambda _: ALPHA)
    before, after = (subset.take(f"caption_{end}", "datasets.template", "") for end in ("prefix", "suffix"))
    if before or after:
        subset.settings["template"] = f"{before} {{caption}} {after}".strip()
    if metadata:
        subset.skip("caption_extension", "the metadata holds the captions")
    subset.carry("caption_extension", "caption_extension", extension)
    return subset.settings


def _at_every_size(report: ImportReport, subsets: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """sd-scripts trains at several sizes by listing the same subsets once for each. Here they are one."""
    by_size: dict[Any, list[dict[str, Any]]] = defaultdict(list)
    for subset in subsets:
        try:
            side = sides(subset.get("resolution", report.options.get("resolution")))
        except (ValueError, TypeError, OverflowError):
            return subsets
        by_size[side if isinstance(side, int) else 0].append(subset)

    def alike(group: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [{n: v for n, v in each.items() if n not in SHARED_BY_DATASETS} for each in group]

    largest = by_size[max(by_size)] if by_size else []
    if len(by_size) < 2 or 0 in by_size or any(alike(group) != alike(largest) for group in by_size.values()):
        return subsets
    put_resolutions(report, list(by_size))
    report.options.pop("resolution", None)
    report.carried["resolution"] = "buckets.resolution and progressive"
    for name, value in (item for each in subsets for item in each.items()):
        if name != "resolution" and all(own.get(name) != value for own in largest):
            report.unsupported[f"{name} = {value}"] = (
                "a recipe has one value for all sizes, that of the largest"
            )
    return [{name: value for name, value in each.items() if name != "resolution"} for each in largest]


def import_datasets(report: ImportReport, find: Find, needs_control: bool) -> None:
    datasets = []
    shared: dict[str, Any] = {}
    for options in _at_every_size(report, _subsets(report, find)):
        subset = ImportReport(options)
        if subset.is_on("is_reg", "prior"):
            if "prior" in report.settings:
                why = "a recipe has one folder of class images"
                report.unsupported[f"is_reg in {options.get('image_dir')}"] = why
                continue
            prompt = subset.take("class_tokens", "prior.prompt") or "a photo"
            report.put("prior", {"prompt": prompt, "path": location(subset.take("image_dir", "prior.path"))})
            subset.skip("num_repeats", "class images are always used evenly")
            for name in (*SHARED_BY_DATASETS, *_OF_A_SUBSET):
                subset.options.pop(name, None)  # inherited, and accounted for with the subject's images
        else:
            datasets.append(_dataset(subset, needs_control, "dataset_config" in report.carried))
        for name, value in subset.options.items():
            if name not in SHARED_BY_DATASETS:
                report.options[name] = value
            elif shared.setdefault(name, value) != value:
                why = f"a recipe has one value for all its datasets, here {shared[name]}"
                report.unsupported[f"{name} = {value}"] = why
        report.carried |= {
            n: s if s.startswith(("datasets", "prior")) else f"datasets.{s}"
            for n, s in subset.carried.items()
        }
        report.not_needed |= subset.not_needed
        report.unsupported |= subset.unsupported
    if "dataset_config" not in report.carried:  # these stood in for options that are entered already
        for name in ("image_dir", "metadata_file", "num_repeats", "is_reg", "class_tokens"):
            report.carried.pop(name, None)
            report.not_needed.pop(name, None)
    report.options |= shared
    report.put("datasets", datasets)


def import_prompts(report: ImportReport, find: Find, needs_control: bool, *, inline: bool = False) -> None:
    if not (given := report.take("sample_prompts", "evaluate.prompts")):
        return
    if not inline and not find(given).is_file():
        report.refuse("sample_prompts", "its file is not there")
        report.notes.append(f"{given} is not there, so the dataset's captions are the sample prompts.")
        return
    prompts, seeds = [], []
    for options in prompt_lines(given) if inline else sample_prompts(find(given)):
        one = ImportReport(options, {"prompt": options.pop("prompt", "")})
        for option, setting, convert in (
            ("negative_prompt", "negative", str),
            ("sample_steps", "steps", whole),
            ("scale", "guidance", float),
            ("guidance_scale", "guidance", float),
        ):
            one.carry(option, setting, convert)
        if needs_control:
            one.carry("controlnet_image", "control", location)
        if options.keys() & {"width", "height"}:
            one.put(
                "size", [one.take_number(whole, side, "size", 512) // 8 * 8 for side in ("width", "height")]
            )
        seeds += [whole(options.pop("seed"))] if "seed" in options else []
        report.unsupported |= {
            f"{name} in a sample prompt": "it has no equivalent" for name in (*options, *one.unsupported)
        }
        prompts.append(one.settings)
    report.put("evaluate.prompts", prompts)
    if seeds:
        report.put("evaluate.seeds", list(dict.fromkeys(seeds)))
