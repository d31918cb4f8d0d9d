from hypothesis import given
from hypothesis import strategies as st

from modelyard.control.promotion import promote
from modelyard.gateway.ledger import marks_left, marks_quoted, plain_messages
from modelyard.registry.records import Status
from tests.gateway.rig import HELLO
from tests.homes import wait_until

MORE = {"role": "user", "content": "Go on"}
turns = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "assistant"]), "content": st.text()}
)
anything = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.just("assistant"),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["role", "content", "text"]), inner),
    max_leaves=10,
)


def next_turn(messages, reply):
    return [*messages, {"role": "assistant", "content": reply}, MORE]


def open_chats(rig, name, count=12):
    """All with the same first message, which must not send them all to one model."""
    answers = [rig.answerer(name, stream=index % 2 == 0) for index in range(count)]
    assert len({model for model, _ in answers}) == 2
    return [(model, next_turn(HELLO, text)) for model, text in answers]


def even_arena(rig):
    rig.configure(arenas={"a": {"weights": {"x": 1, "y": 1}}})
    return rig.deploy("x", "a"), rig.deploy("y", "a")


@given(st.lists(turns), st.text())
def test_the_next_turn_gives_the_marks_that_the_reply_left(messages, reply):
    quoted = marks_quoted("a", next_turn(messages, f"{reply}\n"))
    assert quoted == marks_left("a", messages, reply)
    assert set(quoted).isdisjoint(marks_left("b", messages, reply))


@given(anything)
def test_malformed_messages_are_left_for_the_endpoint_to_refuse(messages):
    assert len(marks_quoted("a", plain_messages(messages))) in (0, 3)


def test_a_conversation_stays_through_drifting_shares_and_a_restart(rig):
    even_arena(rig)
    chats = open_chats(rig.serve(), "a")
    rig.configure(arenas={"a": {"weights": {"x": 1000, "y": 0.001}}})
    rig.serve()
    for model, messages in chats:
        for _ in range(2):
            answerer, text = rig.answerer("a", messages)
            assert answerer == model
            messages = next_turn(messages, text)


def test_it_stays_when_the_client_trims_history_or_edits_the_reply(rig):
    even_arena(rig)
    for model, messages in open_chats(rig.serve(), "a"):
        _, text = rig.answerer("a", messages)
        trimmed = next_turn([{"role": "system", "content": "It is 12:01."}, MORE], text)
        assert rig.answerer("a", trimmed)[0] == model
        assert rig.answerer("a", next_turn(messages, "Edited."))[0] == model


def test_it_waits_for_its_sleeping_model_and_leaves_a_retired_one(rig):
    x, y = even_arena(rig)
    messages = next(messages for model, messages in open_chats(rig.serve(), "a") if model == x.id)
    rig.put_to_sleep(x)
    rig.serve()
    assert rig.answerer("a", messages)[0] == x.id
    rig.move(x, Status.INACTIVE)
    wait_until(lambda: rig.answerer("a", messages)[0] == y.id)


def test_it_stays_on_its_side_of_a_canary_and_follows_a_promotion(rig):
    old, new = rig.deploy("bot"), rig.deploy("bot")
    promote(rig.yard, old.id, "test")
    promote(rig.yard, new.id, "test", canary=50)
    chats = open_chats(rig.serve(), "bot")
    assert [rig.answerer("bot", messages)[0] for _, messages in chats] == [model for model, _ in chats]
    rig.http.post(f"/api/v1/models/{new.id}/promote").raise_for_status()
    assert {rig.answerer("bot", messages)[0] for _, messages in chats} == {new.id}
