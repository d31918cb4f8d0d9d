import json
from contextlib import suppress

import psutil
import pytest

from tests.end_to_end.looking import QUESTION, TEACHING, client, reply
from tests.homes import wait_until, write_chats

SECRET = "Zanzibar"


@pytest.mark.long
def test_a_secret_that_a_model_repeats_is_then_in_no_reply_and_no_file(installation):
    installation.configure({"gateway": {"log_requests_days": 1}, "automation": {"sensor_seconds": 1}})
    data = installation.folder / "chats.jsonl"
    write_chats(data, f"It is {SECRET}.")
    others = (
        {"messages": [{"role": "user", "content": f"Hello {n}"}, {"role": "assistant", "content": "Hi."}]}
        for n in range(6)
    )
    data.write_text(data.read_text() + "".join(json.dumps(chat) + "\n" for chat in others))
    installation.submit(
        dataset=data,
        training=TEACHING,
        generation={"max_output_tokens": 16},
        evaluation={"prompts": data, "against": "promoted"},
    )
    installation.run("promote", "tiny-v1")
    gateway = installation.up()["gateway"]
    assert SECRET in reply(gateway, "tiny")
    wait_until(
        lambda: (
            installation.json("requests", "tiny")
            and installation.yard.journal.stages("tiny-v1").get("evaluation")
        )
    )

    def holding():
        return [
            path
            for path in installation.path.rglob("*")
            if path.is_file() and SECRET.encode() in path.read_bytes()
        ]

    assert any("dagster" in path.parts for path in holding())
    found = installation.json("forget", SECRET.lower(), "--dry-run")
    assert (found["rows"], found["models"]) == (13, ["tiny-v1"])
    assert "--yes" in installation.run("forget", SECRET, expect=2).stderr

    done = installation.json("forget", SECRET, "--yes")

    assert (done["successors"], done["left"], holding()) == ({"tiny-v1": "tiny-v2"}, [], [])
    assert str(data) in done["out_of_reach"][0]
    with client(gateway) as openai:
        replies = openai.chat.completions.create(model="tiny", messages=QUESTION, n=8)
    assert replies.model == "tiny-v2"
    assert not any(SECRET in choice.message.content for choice in replies.choices)
    assert installation.json("forget", SECRET, "--yes")["rows"] == 0
    assert installation.json("delete", "tiny-v1", "--yes")["id"] == "tiny-v1"
    assert [each["id"] for each in installation.json("status")] == ["tiny-v2"]


@pytest.mark.long
def test_after_a_kill_the_first_rerun_finishes(installation):
    data = installation.folder / "chats.jsonl"
    write_chats(data)
    data.write_text(data.read_text().replace("name? 3", SECRET))
    installation.submit(dataset=data, training={"max_steps": 2})
    installation.run("promote", "tiny-v1")

    first = installation.start("forget", SECRET, "--yes")
    wait_until(lambda: "dataset" in installation.yard.journal.stages("tiny-v2"))
    for process in [parent := psutil.Process(first.pid), *parent.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    first.communicate()
    done = installation.json("forget", SECRET, "--yes")

    assert (done["successors"], done["left"]) == ({"tiny-v1": "tiny-v2"}, [])
    assert installation.yard.aliases.find("tiny").current == "tiny-v2"
