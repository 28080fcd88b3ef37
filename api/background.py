"""The process of a run that `start` has enqueued. Its order comes on standard input."""

from __future__ import annotations

import json
import signal
import sys

from ..configs import load_recipe
from ..configs.shell import Invocation
from ..store.journal import Journal
from ..store.results import Store
from .proxy import bypass_proxy_for_loopback
from .running import Selection, run_here


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    bypass_proxy_for_loopback()
    order = json.load(sys.stdin)
    recipe = load_recipe(order["recipe"])
    journal = Journal(Store(recipe.store), order["history"], recipe, order["file"])
    with journal.recording():  # from here on, whatever goes wrong is on record
        selection, invocation = Selection(**order["selection"]), Invocation.of(*order["invocation"].values())
        if error := run_here(recipe, selection, queued=journal, invocation=invocation).error:
            raise error


if __name__ == "__main__":
    main()
