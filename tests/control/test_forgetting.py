import json

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.control import actions
from modelyard.control.cleanup import disk_usage
from modelyard.control.forgetting import files_holding, find_traces, forget, out_of_reach
from modelyard.control.intake import submit
from modelyard.control.promotion import promote
from modelyard.control.report import report
from modelyard.control.submitting import stale_versions
from modelyard.core.documents import Document
from modelyard.core.errors import ConflictError, InputError, ModelyardError, NotFoundError
from modelyard.core.phrase import Phrase
from modelyard.datasets.records import read_records
from modelyard.registry.records import Status
from modelyard.registry.request_log import Exchange
from modelyard.registry.votes import Ballot
from tests.records import deployed, pending, record_stage, store_artifact

SECRET = Phrase("Zoë Quill")
SAID = [{"role": "user", "content": "I am ZOË QUILL."}]


@given(st.text(min_size=4).filter(lambda text: len(text.strip()) >= 4), st.booleans())
def test_a_phrase_is_found_however_json_spells_it(text, as_ascii):
    assert Phrase(text).is_in({"turns": [json.dumps(f"a {text} b", ensure_ascii=as_ascii)]})


@given(st.text(), st.text(), st.integers(0, 3), st.booleans())
def test_erasing_takes_the_phrase_and_nothing_else(before, after, layers, as_ascii):
    parts = [f"é{before} ", "ZOË\n Quill", f" {after}"]
    for _ in range(layers):
        parts = [json.dumps(part, ensure_ascii=as_ascii)[1:-1] for part in parts]
    assert SECRET.erased_from("".join(parts)) == f"{parts[0]}[forgotten]{parts[2]}"


def test_a_text_that_would_match_everything_is_refused():
    with pytest.raises(InputError, match="4 characters"):
        Phrase(" a ")


@pytest.fixture
def enter(yard, tmp_path):
    """Submits a spec, and builds it without training."""
    book = openpyxl.Workbook()
    for row in (
        ["customer", "prompt", "chosen", "rejected"],
        ["Zoë Quill", "a", "b", "c"],
        ["Other", "d", "e", "f"],
    ):
        book.active.append(row)
    book.save(tmp_path / "tainted.xlsx")
    (tmp_path / "clean.jsonl").write_text('{"prompt": "a", "completion": "b"}')

    def enter(name, **fields):
        spec = Document({"name": name, "base_model": "org/base", **fields}, "spec")
        return build(yard, submit(yard, spec, "test", folder=tmp_path)[0])

    return enter


def build(yard, submission):
    record_stage(yard, submission, "base_model", "base_model-1")
    record_stage(
        yard, submission, "adapter", store_artifact(yard, f"adapter-{submission.id}", submission).key
    )
    return yard.statuses.move(
        submission, Status.TRAINED if submission.until == "adapter" else Status.DEPLOYED, "test", ""
    )


def test_descendants_are_retrained_in_order_and_an_interrupted_forget_goes_on(
    yard, enter, tmp_path, monkeypatch
):
    monkeypatch.setattr("modelyard.control.submitting._SETTLE_SECONDS", 0)
    enter("parent", dataset="tainted.xlsx", training={"method": "dpo"}, resubmit={"on_change": True})
    enter("child", dataset="clean.jsonl", training={"continue_from": "parent-v1"})
    enter("ranked", dataset="clean.jsonl", reward_model={"dataset": "tainted.xlsx"})
    enter("innocent", dataset="clean.jsonl", training={"continue_from": "ranked-v1"})
    enter("mix", base_model=None, blend={"child-v1": 1, "innocent-v1": 1})
    actions.teardown(yard, "parent-v1", "test")
    promote(yard, "child-v1", "test")
    yard.requests.add(
        [Exchange("chatcmpl-1", "child-v1", "alias:child", {"messages": SAID}, {}, True, 0, 9e9)], 1
    )
    yard.votes.vote(yard.votes.open_battle("a", "child-v1", "ranked-v1", SAID, "x", "y"), "a", "voter")
    yard.votes.thumb("chatcmpl-2", "child-v1", None, True, "From Zoë Quill", "voter")
    yard.journal.log("innocent-v1", "dataset", "Row 3 says Zoë Quill.")

    traces = find_traces(yard, SECRET)
    assert traces.tables == {"requests": (1, 1), "shadow_calls": (0, 0), "battles": (1, 1), "thumbs": (1, 1)}
    assert traces.datasets == {str(tmp_path / "tainted.xlsx"): (1, 2)}
    assert [each.id for each in traces.models] == ["parent-v1", "child-v1", "ranked-v1", "mix-v1"]
    assert out_of_reach(yard, traces)[0].startswith(str(tmp_path / "tainted.xlsx"))

    def fail_the_child(new):
        return (
            yard.statuses.move(new, Status.FAILED, "test", "No.") if new.name == "child" else build(yard, new)
        )

    with pytest.raises(ModelyardError, match="child-v2, which should replace child-v1, is failed"):
        forget(yard, SECRET, "test", fail_the_child, print)
    assert yard.aliases.find("child").current == "child-v1"
    assert yard.requests.get("chatcmpl-1")
    successors = forget(yard, SECRET, "test", lambda new: build(yard, new), print)

    assert successors == {f"{name}-v1": f"{name}-v2" for name in ("parent", "child", "ranked", "mix")}
    live = {each.id: each for each in yard.submissions.find(Status.DEPLOYED)}
    assert live.keys() == {"innocent-v1", "child-v2", "ranked-v2", "mix-v2"}
    assert live["child-v2"].document["training"]["continue_from"] == "parent-v2"
    assert live["mix-v2"].document["blend"].keys() == {"child-v2", "innocent-v1"}
    assert yard.aliases.find("child").current == "child-v2"
    assert not any(yard.store.find(f"adapter-{name}-v1") for name in ("parent", "child"))
    [source] = yard.submissions.get("parent-v2").sources.values()
    [copy] = yard.store.open(yard.store.find(source["key"])).iterdir()
    assert [row["customer"] for row in read_records(copy)] == ["Other"]
    assert (find_traces(yard, SECRET).models, files_holding(yard, SECRET)) == ([], [])
    assert list(stale_versions(yard)) == []
    assert yard.leaderboard("a")[0].battles == 1


def test_a_retrained_cascade_proves_its_share_anew_while_the_incumbent_answers(yard, enter):
    promote(yard, enter("bot").id, "test")
    old = enter("bot", dataset="tainted.xlsx", training={"method": "dpo"})
    promote(yard, old.id, "test", cascade=0.9)
    yard.aliases.promote(old.id, "test", "", 0, threshold=0.5)

    forget(yard, SECRET, "test", lambda new: build(yard, new), print)

    found = report(yard, "bot")
    assert (found.state, found.model, found.incumbent, found.min_agreement) == (
        "shadowing",
        "bot-v3",
        "bot-v1",
        0.9,
    )


def publish(yard, key, holder, files, summary=None):
    folder = yard.home.folder("drafts", key)
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8")
    yard.holds.add(key, holder)
    yard.store.publish(key, folder, summary or {})


def test_a_classifier_keeps_its_checkpoint_though_its_vocabulary_has_the_text(yard):
    files = {"model.onnx": "encoder.layer.0.query", "tokenizer.json": '{"vocab": ["quill", "query"]}'}
    publish(yard, "checkpoint-1", deployed(yard).id, files)

    for phrase in map(Phrase, ("Quill", "query")):
        assert forget(yard, phrase, "test", print, print) == {}
        assert yard.store.find("checkpoint-1")
        assert not files_holding(yard, phrase)


def test_reports_stop_quoting_a_row_that_had_the_text_in_another_column(yard, enter):
    old = enter("bot", dataset="tainted.xlsx", training={"method": "dpo"})
    nearest = [{"text": "What Zoë wrote", "label": "b", "similarity": 1}]
    failures = [{"id": "1", "prompt": "p", "expected": "e", "reply": "r", "nearest": nearest}]
    publish(yard, "dataset-1", old.id, {})
    record_stage(yard, old, "dataset", "dataset-1")
    record_stage(yard, old, "evaluation", failures=failures)
    publish(yard, "file_report-1", old.id, {}, {"failures": failures})
    publish(yard, "suspects-1", "suspects", {"suspects.json": json.dumps(nearest)})
    publish(yard, "file_report-2", enter("other", dataset="clean.jsonl").id, {})

    forget(yard, SECRET, "test", lambda new: build(yard, new), print)

    assert yard.journal.stages(old.id)["evaluation"].summary["failures"] == [failures[0] | {"nearest": []}]
    assert [key for key in yard.store.all_keys() if key.startswith(("file_", "suspects"))] == [
        "file_report-2"
    ]


def test_delete_frees_what_only_it_holds_and_its_id_is_never_given_again(yard):
    kept, gone = deployed(yard, arena="a"), deployed(yard, arena="a")
    for key, holders in {"adapter-own": [gone], "dataset-shared": [kept, gone]}.items():
        for holder in holders:
            store_artifact(yard, key, holder)
    yard.votes.add("a", [Ballot(kept.id, gone.id, "b")])
    promote(yard, gone.id, "test")
    assert disk_usage(yard)["holders"][0] == {
        "holder": gone.id,
        "status": "deployed",
        "own_bytes": 11,
        "shared_bytes": 14,
    }
    with pytest.raises(ConflictError, match="serves the alias"):
        actions.delete(yard, gone.id, "test")
    promote(yard, kept.id, "test")

    assert actions.delete(yard, gone.id, "test").deleted == {"adapter-own": 11}

    with pytest.raises(NotFoundError):
        yard.submissions.get(gone.id)
    assert [(row.id, row.rank, row.losses) for row in yard.leaderboard("a")] == [(kept.id, 1, 1)]
    assert (yard.aliases.find("bot").previous, pending(yard).id) == (None, "bot-v3")
