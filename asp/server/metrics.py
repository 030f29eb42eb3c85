"""The server's Prometheus metrics."""

from __future__ import annotations

import os

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from starlette.requests import Request
from starlette.responses import Response

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

REQUESTS = Counter("asp_requests", "Finished requests.", ["route", "status"])
DURATION = Histogram("asp_request_seconds", "Time to answer.", ["route"], buckets=_SECONDS)
IN_PROGRESS = Gauge(
    "asp_requests_in_progress", "Requests that are running or waiting.", multiprocess_mode="livesum"
)
TOKENS = Counter("asp_tokens", "Tokens that were read or generated.", ["kind"])
BATCH = Histogram(
    "asp_requests_per_step",
    "Requests that were running or waiting at each step of the model.",
    buckets=[2**power for power in range(10)],
)


def report(_: Request) -> Response:
    """Return the metrics, summed over all worker processes."""
    registry = REGISTRY
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        MultiProcessCollector(registry := CollectorRegistry())  # type: ignore[no-untyped-call]
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)
