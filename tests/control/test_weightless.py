import pytest

from modelyard.control import actions
from modelyard.control.card import model_card
from modelyard.control.export import export
from modelyard.control.intake import submit
from modelyard.control.retirement import expired_models
from modelyard.core.documents import Document
from modelyard.core.errors import ConflictError, InputError
from modelyard.installation.spec import spec_of
from modelyard.registry.records import Status
from tests.records import configure, deployed, pending, status_of


@pytest.fixture
def enter(yard):
    configure(yard, {"external": {"incumbent": {"url": "http://127.0.0.1:9/v1", "model": "big"}}})
    return lambda **spec: submit(yard, Document({"name": "bot", **spec}, "spec.yaml"), "test")[0]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({}, "base_model: this field is required"),
        ({"external": "incumbnet"}, "external: The settings have no 'incumbnet'.*Did you mean 'incumbent'"),
        ({"function": "router"}, "no 'router' under `functions`. Add it"),
        (
            {"external": "https://api.example.com/v1"},
            "^spec.yaml: external: must be a name from the settings.*yaml.$",
        ),
        ({"function": "router.py:reply"}, "must be a name from the settings"),
        ({"external": "incumbent", "base_model": "org/base"}, "Keep one of them"),
        ({"external": "incumbent", "dataset": "hf://org/data"}, "dataset: needs weights"),
        ({"blend": {"nobody-v1": 1}}, "blend: .*nobody-v1"),
        ({"blend": {"waiting-v1": 1}}, "waiting-v1 is pending, and a member must serve"),
        ({"blend": {"waiting-v1": 0}}, "greater than 0"),
    ],
)
def test_a_wrong_spec_is_refused_with_its_fix(yard, enter, spec, message):
    pending(yard, "waiting")
    with pytest.raises(InputError, match=message):
        enter(**spec)


def test_a_version_can_change_what_answers_and_keep_the_rest(yard, enter):
    deployed(yard, "a"), deployed(yard, "b")
    trained = enter(base_model="org/base", dataset="hf://org/data", arena="chat")

    external = enter(**{"from": trained.id, "external": "incumbent"})
    blend = enter(**{"from": external.id, "blend": {"a-v1": 1}})
    other_blend = enter(**{"from": blend.id, "blend": {"b-v1": 1}})
    again = enter(**{"from": external.id, "base_model": "org/base"})

    assert [spec_of(each).kind for each in (external, blend, again)] == ["external", "blend", "weights"]
    assert not hasattr(spec_of(external), "training")
    assert (external.document["dataset"], external.document["generation"]) == (None, {})
    assert (other_blend.document["blend"], other_blend.arena) == ({"b-v1": 1}, "chat")


def test_a_member_can_leave_its_arena_but_stays_up_until_its_blend_is_gone(yard, enter):
    member = deployed(yard, "a", grace_seconds=0)
    blend = enter(blend={"a-v1": 1})

    for status in (Status.DEPLOYED, Status.INACTIVE):
        with pytest.raises(ConflictError, match="member of the blend bot-v1"):
            actions.teardown(yard, member.id, "test")
        assert status_of(yard, member) is status
        if status is Status.DEPLOYED:
            actions.deactivate(yard, member.id, "test")
    assert not list(expired_models(yard))

    actions.cancel(yard, blend.id, "test")
    assert len(list(expired_models(yard))) == 1
    assert actions.teardown(yard, member.id, "test").status is Status.TORNDOWN


def test_its_card_says_what_it_is_and_there_is_nothing_to_export(yard, enter, tmp_path):
    id = enter(external="incumbent").id

    assert "the external API 'incumbent'" in model_card(yard, id)
    with pytest.raises(InputError, match="no weights to export"):
        export(yard, id, tmp_path / "out")
