"""Prints requests that schemathesis makes from an OpenAPI file, one JSON object a line.

Usage: python -m broker.tests.generate_requests OPENAPI_FILE SEED EXAMPLES

It runs in a process of its own because schemathesis changes Hypothesis for all who share one.
Real ids appear as `{lease_id}` and the like, for the sender to fill in.
"""

import json
import random
import sys
from urllib.parse import quote, urlencode

import hypothesis
import schemathesis
from schemathesis.core import NOT_SET

from broker.tests.routes import ROUTES

REAL_SHARE = 0.8
REAL_VALUES = {
    **{name: f"{{{name}}}" for name in ("account_id", "lease_id", "producer_id", "token_id")},
    "grant_id": "{grant_id}",
    "subject_id": "{account_id}",
    "id": "{producer_id}",
    "zone": "default",
    "address": "10.0.0.2:1",
    "slab_id": 0,
    "slab_ids": [0, 1],
}


def draw(operation, mode, seed, count):
    cases = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(operation.as_strategy(mode, headers={}))
    def collect(case):
        cases.append(case)

    collect()
    return cases


def realistic(value, chance):
    """A made-up id gets no further than a 404."""
    if isinstance(value, list):
        return [realistic(item, chance) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: REAL_VALUES[name]
        if name in REAL_VALUES and chance.random() < REAL_SHARE
        else realistic(item, chance)
        for name, item in value.items()
    }


def request_of(name, case, chance):
    path = name.split()[1]
    for key, value in realistic(dict(case.path_parameters or {}), chance).items():
        if value != f"{{{key}}}":
            path = path.replace(f"{{{key}}}", quote(str(value), safe="%", errors="replace"))
    query = realistic(dict(case.query or {}), chance)
    if "wait_seconds" in query:
        query["wait_seconds"] = 0.001
    if query:
        path += "?" + urlencode(query, doseq=True, safe="{}", errors="replace")
    body = realistic(case.body, chance)
    if isinstance(body, dict) and chance.random() < REAL_SHARE:
        # Fields must agree with one another, which many random ones together seldom do.
        few = chance.sample(sorted(body), min(len(body), 2))
        body = ROUTES[name].body | {key: body[key] for key in few}
    if isinstance(body, bytes):
        text = body.decode("latin-1")
    else:
        text = None if body is NOT_SET else json.dumps(body)
    return {"route": name, "path": path, "body": text}


def main(openapi_file, seed, count):
    schema, chance = schemathesis.openapi.from_path(openapi_file), random.Random(seed)
    for name in ROUTES:
        method, path = name.split()
        operation = schema[f"/v1{path}"][method]
        # Bodies have by far the most to get wrong.
        examples = count if ROUTES[name].body is None else 3 * count
        for mode in (schemathesis.GenerationMode.NEGATIVE, schemathesis.GenerationMode.POSITIVE):
            for case in draw(operation, mode, seed, examples):
                print(json.dumps(request_of(name, case, chance)))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
