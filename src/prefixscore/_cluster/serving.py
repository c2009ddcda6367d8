"""The HTTP application as a Ray Serve deployment."""

import io
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, replace
from typing import Any
from unittest import mock

import ray
from pydantic import TypeAdapter
from ray import serve
from ray.serve import metrics
from ray.serve.config import BackpressureConfig
from ray.serve.context import _get_global_client

from prefixscore._batch.options import JobOptions
from prefixscore._cluster import serving_proxy
from prefixscore._cluster.pool import plan_pool
from prefixscore._cluster.worker import settle
from prefixscore._engine.trie.fans import Stats
from prefixscore._errors import RunError, UsageError
from prefixscore._http.app import build_app
from prefixscore._http.metrics import Metrics
from prefixscore._http.options import (
    Endpoint,
    RequestLimits,
    ServeOptions,
    api_key_from_environment,
)
from prefixscore._model import ModelOptions
from prefixscore._options import taken

_APPLICATION = "prefixscore"
# A replica with a full queue must still take requests, to answer /health and to send its 429s.
_SPARE_REQUESTS = 64
_HELD_BY_A_PROXY = 4096
_SECONDS_FOR_THE_PROXY = 600
_PATIENT_CHECKS = {
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "200",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
}
_LATENCY_SECONDS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]


def build(arguments: Mapping[str, Any]) -> Any:
    """The Serve application, from the flags of `prefixscore serve` with `_` in place of `-`."""
    rest = dict(arguments)
    names = rest.pop("model", [])
    model, options, limits = (taken(g, rest) for g in (ModelOptions, ServeOptions, RequestLimits))
    if rest:
        raise UsageError(f"unknown application arguments: {', '.join(rest)}")
    # On the command line of `serve run`, every value is text.
    endpoint = Endpoint(
        [
            TypeAdapter(ModelOptions).validate_python(model | {"model": name})
            for name in ([names] if isinstance(names, str) else names)
        ],
        TypeAdapter(ServeOptions).validate_python(options),
        TypeAdapter(RequestLimits).validate_python(limits),
    )
    return _deployment(endpoint).bind(endpoint)


@contextmanager
def serving(endpoint: Endpoint, host: str, port: int, *, private: bool) -> Iterator[dict[str, Any]]:
    """One replica, on a GPU if there is one, that is ready for the whole block.

    Yields what `/api/info` says of the first model.
    """
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    options = JobOptions(actors=1, gpus_per_actor=endpoint.options.gpus_per_actor)
    pool = plan_pool(nodes, endpoint.models[0].device, options, can_grow=not private)
    endpoint = replace(endpoint, models=list(map(pool.placed, endpoint.models)))
    deployment = _deployment(endpoint).options(
        ray_actor_options={"num_cpus": pool.cpus, "num_gpus": pool.gpus},
        max_constructor_retry_count=1,
    )
    if not private and serve.status().proxies:
        raise UsageError("this cluster already runs Ray Serve; add to it with `serve deploy`")
    for_the_proxy = serving_proxy.environment(endpoint.limits.body_bytes) | _PATIENT_CHECKS
    try:
        with _patient_with_the_proxy():
            serve.start(
                proxy_location="HeadOnly",
                http_options={"host": host, "port": port},
                logging_config={"enable_access_log": False},
                controller_options={"runtime_env": {"env_vars": for_the_proxy}},
            )
            try:
                replica = serve.run(deployment.bind(endpoint), name=_APPLICATION)
            except RuntimeError as error:
                raise _explain(error) from error
        try:
            yield replica.describe_first_model.remote().result()
        finally:
            serve.delete(_APPLICATION)  # lets the requests in flight finish
    finally:
        if not private:  # a private cluster takes Serve with it, sooner and with less noise
            with redirect_stdout(io.StringIO()):  # Ray reports the end of its own controller there
                serve.shutdown()


@contextmanager
def _patient_with_the_proxy() -> Iterator[None]:
    """Serve gives its proxy a minute, with no setting for it. A busy machine can need more."""
    try:
        with (
            mock.patch("ray.serve._private.api.HTTP_PROXY_TIMEOUT", _SECONDS_FOR_THE_PROXY),
            mock.patch("ray.serve._private.client.HTTP_PROXY_TIMEOUT", _SECONDS_FOR_THE_PROXY),
        ):
            yield
    except (TimeoutError, ray.exceptions.RayError) as error:
        cause = str(error).strip().splitlines()[-1].rstrip(".")
        raise RunError(f"the server did not start: {cause}. The machine may be too busy") from error


@serve.ingress()
class Replica:
    """Holds a `Scorer` for each model. A separate deployment for them would add a hop."""

    def __init__(self, endpoint: Endpoint) -> None:
        key = endpoint.api_key or api_key_from_environment()
        endpoint = replace(endpoint, api_key=key)
        # A config's host never reaches the builder, and its key may be set only here.
        if (client := _get_global_client()) and (host := client.http_config.host) is not None:
            endpoint.check_may_listen_on(host)
        endpoint = replace(endpoint, models=list(map(settle, endpoint.models)))
        self._built = build_app(endpoint, _PrometheusMetrics())

    def __serve_build_asgi_app__(self) -> Any:
        return self._built

    async def describe_first_model(self) -> dict[str, Any]:
        return self._built.state.first_model.describe()


class _PrometheusMetrics(Metrics):
    def __init__(self) -> None:
        self._calls = metrics.Counter("prefixscore_requests", "Calls.", ("path", "status"))
        self._latency = metrics.Histogram(
            "prefixscore_latency_seconds", "Time to answer.", _LATENCY_SECONDS, ("path",)
        )
        self._batch_size = metrics.Histogram(
            "prefixscore_batch_size", "Rows run together.", [2**n for n in range(9)], ("model",)
        )
        self._tokens = {
            name: metrics.Counter(f"prefixscore_{name}", name.replace("_", " "), ("model",))
            for name in asdict(Stats())
        }

    def call_ended(self, route: str, status: int, seconds: float) -> None:
        self._calls.inc(tags={"path": route, "status": str(status)})
        self._latency.observe(seconds, {"path": route})

    def batch_ended(self, model: str, rows: int, tokens: Stats) -> None:
        self._batch_size.observe(rows, {"model": model})
        for name, count in asdict(tokens).items():
            if count:  # Ray refuses to add zero
                self._tokens[name].inc(count, {"model": model})


def _deployment(endpoint: Endpoint) -> Any:
    return serve.deployment(
        name="Scorer",
        ray_actor_options={"num_gpus": endpoint.options.gpus_per_actor or 0},
        max_ongoing_requests=endpoint.limits.max_queue + _SPARE_REQUESTS,
        max_queued_requests=_HELD_BY_A_PROXY,
        backpressure_config=BackpressureConfig(status_code=429, retry_after_s=1),
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.2,
        logging_config={"enable_access_log": False},
    )(Replica)


def _explain(error: RuntimeError) -> Exception:
    """Serve hands on a replica's failure as the text of its traceback."""
    application = serve.status().applications.get(_APPLICATION)
    messages = (
        [status.message for status in application.deployments.values()] if application else []
    )
    text = re.sub(r"\x1b\[[\d;]*m", "", "\n".join([str(error), *messages])).strip()
    if ours := re.findall(r"^prefixscore\._errors\.UsageError: (.*)", text, re.MULTILINE):
        return UsageError(ours[-1])
    return RunError(f"the server did not start: {text.splitlines()[-1]}")
