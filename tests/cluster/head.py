"""`ray start`, for a node whose workers are forks of a process that has imported the libraries.

prefixscore is not among those, so a job's workers still import the copy that the job has shipped.
Ray also runs this file to start each worker, so its own imports are light.
"""

import json
import os
import runpy
import sys

_CONTEXT = "--serialized-runtime-env-context="


def start(*flags):
    from ray._private.node import Node
    from ray.scripts.scripts import cli

    from prefixscore._cluster import startup
    from prefixscore._cluster.forks import ForkServer, fork_server

    Node.start_ray_client_server = lambda _: None  # no test connects to it
    libraries = [name for name in startup._WORKERS_IMPORT if not name.startswith("prefixscore")]
    libraries += ["ray.serve", "transformers.modeling_utils"]
    with fork_server(libraries, **startup._FOR_THOSE_IMPORTS) as forks:
        if forks:
            *python, script, _, door = forks.launcher
            forks = ForkServer(forks.pid, [*python, __file__, "launch", script, door])
        with startup.slim_nodes(forks, with_metrics=True):  # a job is submitted through the agent
            cli(["start", *flags])


def launch(script, door, python, _setup, *words):
    """The product's launcher forks no worker that has a runtime environment, so apply it here."""
    contexts = (word.removeprefix(_CONTEXT) for word in words if word.startswith(_CONTEXT))
    context = json.loads(next(contexts, "{}"))
    os.environ.update(context.get("env_vars", {}))
    _, folder, _ = context.get("command_prefix") or ["cd", ".", "&&"]
    worker = [__file__, "work", folder, *(word for word in words if not word.startswith(_CONTEXT))]
    sys.argv[1:] = "launch", door, python, "", *worker
    runpy.run_path(script, run_name="__main__")


def work(folder, *command):
    os.chdir(folder)
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv[:] = command
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    {"start": start, "launch": launch, "work": work}[sys.argv[1]](*sys.argv[2:])
