import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from modelyard.control.card import hub_id, literal, model_card
from modelyard.installation.yard import Yard
from modelyard.registry.votes import Ballot, Votes
from tests.records import record_stage
from tests.release.conftest import record

MARKUP = "`` <img src=x> [a](https://example.org) |\n\n# *b* `"


@given(st.text("`a \n\r\\<>[]*|#\x1b\u2028"))
@example(MARKUP)
def test_any_text_is_one_code_span(text):
    _, inline, _ = MarkdownIt().parse(literal(text))
    assert [token.type for token in inline.children] == ["code_inline"]
    assert inline.children[0].content.split() == text.replace("\x1b", " ").split()


def test_a_card_keeps_users_text_as_text_and_their_folders_to_itself():
    yard = Yard()
    submission = record(yard, base_model="/private/model", dataset=["/private/<b>.jsonl", f"s3://{MARKUP}"])
    page = MarkdownIt().render(model_card(yard, submission.id))
    assert "&lt;b&gt;.jsonl" in page
    assert "&lt;img src=x&gt;" in page
    assert not any(part in page for part in ("private", "<b>", "<img", "<a", "<em"))


def test_a_card_has_the_scores_and_the_standing():
    yard = Yard()
    id = record(yard, "deployed", arena="guides").id
    reports = {
        "endpoint": {},
        "safety_score": {"score": 0.75, "score_low": 0.5, "score_high": 0.9, "replies": 32},
        "profile": {
            "throughput_at_target": 1.5,
            "target_seconds": 3.7,
            "input_tokens": 128,
            "output_tokens": 32,
        },
        "evaluation": {
            "baseline": "bot-v0",
            "scorer": "judge",
            "win_rate": 0.6,
            "win_rate_low": 0.4,
            "win_rate_high": 0.8,
        },
    }
    for name, report in reports.items():
        record_stage(yard, yard.submissions.get(id), name, f"{name}-key", **report)
    Votes(yard.database).add("guides", [Ballot(id, "rival", "a")] * 7)

    card = model_card(yard, id)
    for fact in ("75.0% of 32 replies", "1.50 requests", "`bot-v0`: 60.0%", "place 1", "after 7 battles"):
        assert fact in card


@pytest.mark.parametrize(
    ("address", "expected"),
    [("org/model@v1", "org/model"), ("hf://org/model", "org/model"), ("/models/a", None), ("s3://a/b", None)],
)
def test_hub_ids_are_told_from_other_addresses(address, expected):
    assert hub_id(address) == expected


@pytest.mark.xdist_group("release")
@pytest.mark.slow
def test_a_real_card_has_the_lineage_and_shows_on_the_asset(deployed):
    from orchestration.instance import open_instance

    yard = deployed.installation.yard
    card, stages = model_card(yard, deployed.id), yard.journal.stages(deployed.id)
    assert all(stages[name].key in card for name in ("dataset", "adapter", "quantized_checkpoint"))
    assert f"{stages['adapter'].summary['held_out_loss_after']:.3f} after" in card

    import dagster as dg

    with open_instance(yard) as instance:
        event = instance.get_latest_materialization_event(dg.AssetKey("quantized_checkpoint"))
    assert stages["quantized_checkpoint"].key in event.asset_materialization.metadata["model_card"].value
