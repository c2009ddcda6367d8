import json
import logging
import os
import shlex
import socket
import sys
import time
from contextlib import suppress
from typing import Annotated, Any

import typer

from prefixscore._batch.store.summary import aligned
from prefixscore._cluster.pool import rehearsed_gpus
from prefixscore._errors import UsageError
from prefixscore._http.options import API_KEY_VARIABLE, Endpoint, RequestLimits, ServeOptions
from prefixscore._model import Model, ModelOptions
from prefixscore.tasks._decide.head_files import read_head_folder
from prefixscore.tasks._decide.scope import ANY_QUESTION

_RERANK_EXAMPLE = {"query": "What is the capital of Italy?", "documents": ["Rome is.", "Oslo is."]}
_SCORE_EXAMPLE: dict[str, Any] = {
    "prompt": "The capital of Italy is",
    "candidates": [" Rome", " Paris"],
}
_STATE_EXAMPLE = "The parcel is nine days late."


def serve(
    models: list[ModelOptions],
    options: ServeOptions,
    limits: RequestLimits,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Where Prometheus can scrape.")
    ] = None,
) -> None:
    """Answer over HTTP. --model may be repeated: the first is the default."""
    from prefixscore._cluster.startup import connected

    endpoint = Endpoint(models, options, limits)
    endpoint.check_may_listen_on(host)
    address, port = _free_address(host, port)
    if metrics_port:
        _free_address("127.0.0.1", metrics_port)
    # Only checks that need no torch, which would add seconds to every start. The replica does all.
    first = Model(endpoint.models[0])
    if options.head:
        head = read_head_folder(os.path.expanduser(options.head))
        head.check_fitted_on(first.checkpoint.identity)

    print(f"Starting Ray and loading {models[0].model}", file=sys.stderr)
    rehearsed = rehearsed_gpus(models[0].device, options.gpus_per_actor)
    with suppress(KeyboardInterrupt), connected(metrics_port, rehearsed) as private:
        from prefixscore._cluster.serving import serving

        if metrics_port and not private:
            raise UsageError("--metrics-port is for a private Ray; this cluster has its own")
        logging.getLogger("ray.serve").disabled = True
        with serving(endpoint, address, port, private=private) as described:
            url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            lines = [("Ready", url), ("Try", _curl_line(url, endpoint, described))]
            if metrics_port:
                lines.append(("Metrics", f"http://127.0.0.1:{metrics_port}/metrics"))
            print(aligned(lines))
            sys.stdout.flush()
            while True:
                time.sleep(60)


def _free_address(host: str, port: int) -> tuple[str, int]:
    """Fail now, since Serve would try a taken port again and again."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as probe:
            return probe.getsockname()[:2]
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise UsageError(f"cannot listen on port {port} of {host}: {cause}") from error


def _curl_line(url: str, endpoint: Endpoint, model: dict[str, Any]) -> str:
    route, body = "api/score", _SCORE_EXAMPLE
    if model["head"]:
        questions = model["examples"] or [ANY_QUESTION]
        route, body = "api/evaluate", {"state": _STATE_EXAMPLE, "questions": questions[:1]}
    elif not model["decides"]:
        route, body = "v2/rerank", _RERANK_EXAMPLE
    key = f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"' if endpoint.api_key else ""
    return f"curl {shlex.quote(f'{url}/{route}')}{key} -d {shlex.quote(json.dumps(body))}"
