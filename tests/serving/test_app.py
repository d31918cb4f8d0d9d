import pytest

from tests.homes import wait_until
from tests.seeing import asking, png
from tests.serving.running import QUESTION


def test_health_says_who_serves_and_how_long_it_has_been_idle(endpoint):
    endpoint.chat()
    health = endpoint.http.get("/health").json()
    assert (health["status"], health["model"], health["attempt"]) == ("ok", "pebble-v2", 3)
    wait_until(lambda: endpoint.http.get("/health").json()["idle_seconds"] > health["idle_seconds"])


def test_models_are_listed_for_openai_and_for_kserve(endpoint):
    assert [model.id for model in endpoint.openai.models.list()] == ["pebble-v2"]
    assert endpoint.openai.models.retrieve("pebble").id == "pebble-v2"
    assert endpoint.http.get("/v1/models").json()["models"] == ["pebble-v2"]
    assert endpoint.http.get("/v1/models/pebble-v2").json()["ready"] is True
    assert endpoint.http.get("/v1/models/pebble-v1").json()["error"]["code"] == "model_not_found"


def test_kserve_predicts_one_reply_for_each_instance(endpoint):
    instances = ["Who are you?", {"messages": QUESTION}, {"prompt": "The", "max_tokens": 3}]
    body = {"instances": instances, "parameters": {"temperature": 0, "max_tokens": 8}}
    predictions = endpoint.http.post("/v1/models/pebble:predict", json=body).json()["predictions"]
    completion = endpoint.complete("The", temperature=0, max_tokens=3).json()["choices"][0]["text"]
    assert predictions == [*endpoint.texts(temperature=0) * 2, completion]


@pytest.mark.parametrize("instance", [{"text": "Hi"}, {"prompt": "Hi", "n": 2}, {"prompt": ["a", "b"]}, 7])
def test_kserve_names_the_wrong_instance(endpoint, instance):
    response = endpoint.http.post("/v1/models/pebble:predict", json={"instances": ["Hi", instance]})
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith("instances.1")


def test_metrics_count_tokens_and_outcomes(endpoint):
    def counts():
        requests = (
            endpoint.metric("modelyard_requests_total", route="chat", status=s) for s in ("200", "400")
        )
        return [*requests, endpoint.metric("modelyard_completion_tokens_total")]

    before = counts()
    endpoint.chat(n=2, ignore_eos=True)
    endpoint.chat(top_p=2)
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [1, 1, 16]


def test_every_failure_has_an_openai_error_body(endpoint):
    http, chat = endpoint.http, "/v1/chat/completions"
    responses = [
        http.post(chat, content=b'{"messages": '),
        http.post(chat, json={"messages": QUESTION}, headers={"Origin": "https://elsewhere.example"}),
        http.get("/health", headers={"Host": "elsewhere.example"}),
        http.post("/v1/embeddings"),
        http.get(chat),
        http.post(chat, json={"messages": [{"role": "user", "content": " " * 3_000_000}]}),
        http.post(chat, content=iter([b" " * 1_000_000] * 34)),
    ]
    assert [response.status_code for response in responses] == [400, 403, 403, 404, 405, 413, 413]
    assert all(response.json()["error"]["message"] for response in responses)


def test_a_model_that_reads_only_text_says_so_by_name_however_large_the_picture(endpoint):
    messages = [asking("What is this?", png() + bytes(3 << 20))]
    instances = {"instances": [{"messages": messages}]}
    for response in (
        endpoint.chat(messages),
        endpoint.http.post("/v1/models/pebble:predict", json=instances),
    ):
        error = response.json()["error"]
        assert (response.status_code, error["code"]) == (400, "pictures_not_supported")
        assert error["message"].startswith("pebble-v2 reads only text")
