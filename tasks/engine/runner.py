"""Running one stage, without Prefect."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from ...configs.errors import SafelightError, Stale, UserError, is_stop, some
from ...store.events import StageChange
from ...store.failures import message_of
from ...store.leases import Lease
from ...store.results import Result
from ...trainer import timeline
from ...trainer.protocol.requests import FindFit
from ..stages import STAGES
from ..workers.process import WorkerFailed
from .context import StageContext
from .references import Reference, ReferenceLike
from .session import Session
from .stage import Decision, Stage, Work

_TABLES = {"caption": "autocaption", "curate": "curate", "mask": "automask"}


def run_stage(
    session: Session, name: str, references: Sequence[ReferenceLike] = (), force: bool = False, **options: Any
) -> Reference:
    session.end_if_stopped()
    stage = STAGES[name](StageContext.of(session, name, references, force), **options)
    try:
        with timeline.recording(stage.activity) as seconds:
            reference = _run(stage)
    except BaseException as error:
        ending = StageChange(
            "stopped" if is_stop(error) else "failed", message_of(error), sum(seconds.values())
        )
        session.emit(ending, name)
        raise
    if reference.state == "skipped":
        return reference
    reference = reference.model_copy(update={"seconds": sum(seconds.values()), "timeline": seconds})
    ending = StageChange("ran" if reference.state == "ran" else "cached", reference.reason, reference.seconds)
    session.emit(ending, name)
    return reference


def _run(stage: Stage) -> Reference:
    context, session, name = stage.context, stage.context.session, stage.context.stage
    unchecked = [each for each, manifest in context.upstream.lineage.items() if manifest not in session.memo]
    if reason := stage.skip_reason():
        stage.on_skip()
        return stage.skipped(reason)
    context.emit(StageChange("running"))
    _check_upstream(context, unchecked)
    stage.prepare()
    decision = stage.decide()
    session.journal.begin(name, decision.key, decision.inputs, stage.gc_roots())
    if decision.reason:
        lease = stage.lease(decision.key)
        with lease.held(lambda: session.wait(name, "Another run is working on this; waiting for it.")):
            session.journal.wait_for(None)
            decision = stage.decide()  # another run may just have done it
            result, work = _build(stage, decision, lease)
            stage.publish(result)
    else:
        assert decision.result
        result, work = decision.result, decision.cached_work()
    stage.show(result)
    session.journal.finish(name)
    session.memo[result.manifest] = result
    for note in (*stage.correction_notes(result), *stage.notes(result)):
        context.note(note)
    reference = stage.reference("ran" if decision.reason else "cached", decision, work, result)
    session.store.digests.save()
    return reference


def _check_upstream(context: StageContext, unchecked: list[str]) -> None:
    """Results from another session may be of another recipe, and would poison what is keyed on this one."""
    session, lineage = context.session, context.upstream.lineage
    for name in STAGES[context.stage].reads:
        if name not in lineage and not STAGES[name](context).skip_reason():
            context.result(name)  # which names what is missing
    if context.summary.get("uncaptioned") and context.stage not in ("caption", "select"):
        raise UserError(
            f"{context.stage} was given items whose captions have yet to be generated. "
            "Pass them through `caption` first, or remove [autocaption]."
        )
    for name in ("curate", "mask"):
        if context.stage == "bucket" and name not in lineage and not STAGES[name](context).skip_reason():
            context.note(f"These items have not been through `{name}`, so [{_TABLES[name]}] has no effect.")
    for name in unchecked:
        result = context.result(name)
        session.journal.keep(result)
        earlier = STAGES[name](dataclasses.replace(context, min_generation=""))
        if not earlier.skip_reason() and (changed := earlier.changes_since(result)):
            raise Stale(
                f"The result of {name} that {context.stage} was given does not fit this recipe and its model "
                f"({some(changed, 3)}). Run the flow again, with one recipe for both",
                "",
            )


def _build(stage: Stage, decision: Decision, lease: Lease) -> tuple[Result, Work]:
    if decision.result:
        return decision.result, decision.cached_work()
    with stage.store.draft() as draft:
        try:
            work = stage.build(draft)
        except WorkerFailed as error:
            if error.out_of_memory:
                raise SafelightError(memory_advice(stage.context, error)) from error
            raise
        draft.info.update(items=work.computed + work.reused, details=work.details)
        lease.confirm()
        return stage.store.publish(stage.name, decision.key, decision.inputs, draft), work


def memory_advice(context: StageContext, error: WorkerFailed) -> str:
    """What to change. If it was the GPU's memory, a new worker tries settings until some fit."""
    stage, train, method = context.stage, context.recipe.train, context.recipe.method
    if table := _TABLES.get(stage):
        return f"{stage} ran out of memory. Choose a smaller {table}.model, or close other programs."
    if stage == "train" and context.recipe.cluster.is_sharded:  # which one process cannot try out
        return (
            "train ran out of memory. You can lower train.batch_size and raise train.accumulation, "
            "shard over more GPUs, or lower buckets.resolution."
        )
    if error.maybe_gpu:
        with contextlib.suppress(WorkerFailed):
            advice = context.session.worker.call(
                FindFit(context.longest_captions()), context.job(()), context.hear
            )
            return f"{stage} ran out of the GPU's memory. {advice}"
    has_frozen_denoiser = not method.trains_base and stage not in ("latents", "text")
    smaller = "nf4" if train.quantization else "float8"
    remedies = {
        "remove train.gradient_checkpointing = false": train.gradient_checkpointing is False,
        f'set train.quantize = "{smaller}"': has_frozen_denoiser and train.quantization != "nf4",
        "set cache.quantize_text = true": stage == "text" and not context.recipe.cache.quantize_text,
        'set train.optimizer = "adafactor"': method.trains_base and train.optimizer != "adafactor",
        "lower train.batch_size": train.batch_size > 1,
        "lower buckets.resolution": True,
    }
    listed = ", ".join(remedy for remedy, applies in remedies.items() if applies)
    return f"{stage} ran out of memory. You can {listed}, or close other programs that take memory."
