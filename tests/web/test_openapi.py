"""Every route in the OpenAPI schema, driven from that schema: whatever comes in, never a 500."""

import os
from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from support import quick_slice
from support.commands import init, run
from support.servers import client, serving

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 12))
WORK = """
[[requests]]
name = "mc-a"
state = "assignment-approved"
[[jobs]]
count = 3
external = true
"""
MALFORMED = (
    *(b"{", b"\xff", b"[[]]", b"[" * 100_000, b"9" * 5000, b"[NaN]"),
    *(b'{"1": {"\\ud800": {"Status": "\\ud800"}}, "search": "\\ud800"}',),
    *(b'{"99999999999999999999": {}, "search": 1}',),
)


@pytest.fixture
def web():
    init(WORK)
    with client() as web:
        yield web
    run("verify")


@pytest.mark.parametrize("examples", quick_slice([2, EXAMPLES]))
def test_no_call_that_fits_the_schema_or_breaks_it_is_a_server_error(web, examples):
    schema = schemathesis.openapi.from_dict(web.get("/openapi.json").json())
    outcomes = Counter()

    def drive(operation, mode):
        @settings(
            max_examples=examples,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(generation_mode=mode))
        def call(case):
            status = case.call(base_url=url).status_code
            assert status < 500, case.as_curl_command()
            outcomes[operation.tags[0], status // 100] += 1

        call()

    with serving() as url:
        for operation in (each.ok() for each in schema.get_all_operations()):
            drive(operation, GenerationMode.POSITIVE)
            if operation.body:
                drive(operation, GenerationMode.NEGATIVE)
    assert set(outcomes) >= {(tag, kind) for tag in ("ReqMgr2", "DiracX") for kind in (2, 4)}


def test_every_route_that_takes_a_body_refuses_a_malformed_one(web):
    paths = web.get("/openapi.json").json()["paths"]
    routes = [
        (m, path) for path in paths for m, what in paths[path].items() if "requestBody" in what
    ]
    assert {path.split("/")[1] for _, path in routes} == {"api", "reqmgr2"}
    for method, path in routes:
        for body in MALFORMED:
            reply = web.request(
                method, path, content=body, headers={"Content-Type": "application/json"}
            )
            assert 400 <= reply.status_code < 500, (method, path, body[:50])
