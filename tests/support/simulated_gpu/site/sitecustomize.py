"""Gives a worker process the card that `simulated_gpu.environment` describes."""

import json
import os
import sys

if "safelight.trainer.worker.server" in sys.orig_argv:
    import simulated_gpu

    simulated_gpu.prepare()
    from simulated_gpu.card import Card
    from simulated_gpu.driver import plugged_in

    for_good = plugged_in(Card(**json.loads(os.environ[simulated_gpu.VARIABLE])))
    for_good.__enter__()
