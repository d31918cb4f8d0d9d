"""Seeded nonsense for every route. MODELYARD_FUZZ_ROUNDS makes it run longer."""

import json
import os
import random
import re
from urllib.parse import quote

import pytest

from tests.gateway.rig import HELLO

pytestmark = pytest.mark.slow

TEXTS = [
    "",
    " ",
    "\0",
    "\ud800",
    "a",
    "bot",
    "bot-v1",
    "arena:a",
    "battle-",
    "é🙂",
    "%",
    "../x",
    "9" * 30,
    "x" * 5000,
]
SCALARS = [*TEXTS, None, True, False, 0, -1, 1.5, 2**31, 2**63, 10**400, 1e308, float("nan"), float("inf")]
VALID = {
    "completions": {
        "model": "a",
        "messages": [*HELLO, {"role": "assistant", "content": [{"text": "Hi"}]}, *HELLO],
        "prompt": ["a"],
        "stream": False,
        "user": "u",
        "n": 1,
        "max_tokens": 5,
    },
    "battles": {"arena": "a", "messages": HELLO, "temperature": 1, "chat_template_kwargs": {"x": 1}},
    "vote": {"winner": "a", "voter": "ann"},
    "thumb": {"up": True, "comment": "Fine", "voter": "ann"},
    "promote": {"canary": 10, "reason": "why"},
    "jobs": {
        "spec": {"name": "new", "base_model": "some/model", "from": None, "training": {}},
        "overrides": {"training.epochs": 1},
        "until": "adapter",
    },
}


def nonsense(rng, depth=2):
    kind = rng.random() if depth else 1
    if kind < 0.15:
        return [nonsense(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind < 0.3:
        return {rng.choice(TEXTS): nonsense(rng, depth - 1) for _ in range(rng.randrange(3))}
    if kind < 0.35:
        return json.loads("[" * (levels := rng.choice([150, 300])) + "]" * levels)
    return rng.choice(SCALARS)


def mutated(value, rng):
    """A copy with one part, at any depth, replaced or added."""
    if isinstance(value, dict) and value and rng.random() < 0.9:
        key = rng.choice(list(value) if rng.random() < 0.9 else TEXTS)
        return value | {key: mutated(value.get(key), rng)}
    if isinstance(value, list) and rng.random() < 0.8:
        place = rng.randrange(len(value))
        return [*value[:place], mutated(value[place], rng), *value[place + 1 :]]
    return nonsense(rng)


def test_no_request_makes_the_gateway_fail(rig):
    def text(valid):
        return quote(rng.choice([valid] * 20 + TEXTS[1:]).encode(errors="surrogatepass"), safe="")

    rounds = int(os.environ.get("MODELYARD_FUZZ_ROUNDS", "3"))
    rng, failures = random.Random(rounds), {}
    rig.deploy("bot", "a"), rig.deploy("rival", "a")
    paths = rig.serve(max_request_tokens=10_000).http.get("/openapi.json").json()["paths"]
    battle = rig.battle("a").json()
    ids = {"vote": battle["id"], "thumb": battle["a"]["id"]}
    routes = [(method, path) for path in paths for method in paths[path]]
    routes += [
        (method, path) for method, path in routes if method == "post" and path.split("/")[-1] in VALID
    ] * 6
    for _ in range(rounds):
        for method, path in routes:
            last = path.split("/")[-1]
            names = {"id": ids.get(last, "bot-v1"), "name": "bot", "action": "pin", "digest": "0" * 64}
            url = re.sub(r"{(\w+)}", lambda match, names=names: text(names[match[1]]), path)
            fields = [
                each["name"] for each in paths[path][method].get("parameters", ()) if each["in"] == "query"
            ]
            url += "?" + "&".join(f"{name}={text('1')}" for name in fields if rng.random() < 0.5)
            body = json.dumps(mutated(VALID.get(last, {"reason": "why"}), rng)).encode()
            body = body[: rng.randrange(len(body))] if rng.random() < 0.05 else body
            kind = rng.choice(["application/json"] * 9 + ["text/yaml", "multipart/form-data; boundary=x"])
            headers = {"content-type": kind, "connection": "close"}
            if (status := rig.http.request(method, url, content=body, headers=headers).status_code) >= 500:
                failures[method, path, body[:400]] = (status, url[:200])
    assert failures == {}


def test_a_body_of_countless_mistakes_is_refused_for_the_first(rig):
    unknown = dict.fromkeys(map(str, range(100_000)), 0)
    refused = rig.serve().http.post("/api/v1/battles", json={"arena": "a", "messages": HELLO, **unknown})
    assert refused.json()["error"]["message"] == "0: Extra inputs are not permitted."
