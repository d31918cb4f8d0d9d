"""The page and the API's docs, in Chromium."""

import pytest
from playwright.sync_api import expect

from modelyard.registry.keys import Keys, Role
from modelyard.registry.tables import thumbs
from modelyard.registry.votes import Ballot
from tests.gateway.test_providers import provider  # noqa: F401
from tests.homes import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]
MARKUP = '<img src="static/icon.svg" onload="document.title=1"><script>document.title=2</script><b>&amp;</b>'


def say(page, text):
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_role("textbox", name="Message").fill(text)
    page.keyboard.press("Enter")


def test_without_an_arena_to_vote_in_the_page_opens_on_the_models(rig, page):
    bot = rig.deploy("bot", "alone")
    page.goto(rig.serve().url)
    expect(page).to_have_url(f"{rig.url}/#models")
    expect(page.get_by_role("link", name=bot.id)).to_be_visible()


def test_vote_blind_then_read_the_leaderboard(rig, page):
    good, poor = rig.deploy("pebble", "a"), rig.deploy("gravel", "a")
    good.text, poor.text = MARKUP, "Dunno."
    rig.yard.votes.add("a", [Ballot("<i>imported</i>", poor.id, "tie")])
    page.goto(rig.serve().url)
    say(page, MARKUP)
    expect(page.get_by_role("button", name="It's a tie")).to_be_visible()
    assert "pebble" not in page.content()
    side = "AB"[page.locator(".text").all_text_contents().index(MARKUP)]
    page.get_by_role("button", name=f"{side} is better").click()
    expect(page.locator(".won .revealed")).to_have_text(good.id)

    say(page, "And then?")
    wait_until(lambda: page.wait_for_timeout(20) or len(poor.requests) == 2)
    assert [message["content"] for message in poor.requests[1]["messages"]] == [MARKUP, MARKUP, "And then?"]

    page.get_by_role("link", name="Leaderboard").click()
    best = rig.http.get("/api/v1/leaderboard").json()[0]
    expect(page.locator("tbody tr").first).to_contain_text(good.id)
    bounds = f"{best['rating_low']:.0f} to {best['rating_high']:.0f}"
    expect(page.locator(".bounds").first).to_have_text(bounds)
    expect(page.get_by_role("cell", name="<i>imported</i>")).to_be_visible()
    assert (page.locator("main :is(img, script, b, i)").count(), page.title()) == (0, "modelyard")

    page.set_viewport_size({"width": 360, "height": 700})
    for view in ("Battle", "Chat", "Leaderboard"):
        page.get_by_role("link", name=view).click()
        expect(page.locator(f"#{view.lower()}-view")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_chat_with_a_key_streams_takes_a_thumb_and_shows_a_failure(rig, page):
    bot = rig.deploy("bot")
    bot.text = MARKUP
    key = Keys(rig.yard.database).create("voter", Role.CHAT)
    page.goto(f"{rig.serve().url}/#chat")
    for attempt, outcome in (("wrong", "That key was refused."), (key, "Say something to begin.")):
        page.get_by_label("API key").fill(attempt)
        page.keyboard.press("Enter")
        expect(page.get_by_text(outcome)).to_be_visible()

    bot.flowing.clear()
    say(page, "Hello")
    expect(page.locator(".text")).to_have_text(MARKUP[:3])
    bot.flowing.set()
    expect(page.locator(".text")).to_have_text(MARKUP)
    page.get_by_role("button", name="Bad reply").click()
    page.get_by_label("Comment").fill("Markup!")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Saved")).to_be_visible()
    assert [(row.up, row.comment, row.reply) for row in rig.rows(thumbs)] == [(False, "Markup!", MARKUP)]

    bot.flowing.clear()
    say(page, "Stop soon")
    expect(page.locator(".text").last).to_have_text(MARKUP[:3])
    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: page.wait_for_timeout(20) or bot.disconnects == 1)
    expect(page.get_by_text("You stopped it here.")).to_be_visible()

    bot.mode = 500
    say(page, "Not lost")
    expect(page.get_by_role("alert")).to_contain_text("The model could not answer.")
    expect(page.get_by_role("textbox", name="Message")).to_have_value("Not lost")
    page.get_by_role("button", name="Close").click()
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.get_by_role("link", name="Models")).to_be_hidden()


def test_a_providers_own_stream_is_shown_and_takes_a_thumb(rig, page, provider):  # noqa: F811
    page.goto(f"{rig.url}/#chat/gpt")
    say(page, "Hello")
    expect(page.locator(".text")).to_have_text("billing")
    assert provider.seen[0].path == "/v1/chat/completions"
    page.get_by_role("button", name="Bad reply").click()
    wait_until(lambda: page.wait_for_timeout(20) or rig.rows(thumbs))
    expect(page.get_by_text("It broke off")).to_be_hidden()


def test_a_conversation_never_moves_to_another_arena_and_the_leaderboard_says_why(rig, page):
    models = [
        rig.deploy(name, arena) for arena in ("first", "second") for name in (f"{arena}-support-bot", arena)
    ]
    rig.deploy("newcomer", "second", awaiting=["evaluation"])
    page.set_viewport_size({"width": 320, "height": 600})
    models[2].text = models[3].text = "A long reply.\n" * 40
    page.goto(f"{rig.serve().url}/#battle/second")
    say(page, "Hello")
    expect(page.get_by_role("button", name="A is better")).to_be_attached()
    expect(page.get_by_text("Model A", exact=True)).to_be_in_viewport()
    page.get_by_role("button", name="A is better").click()
    expect(page.get_by_text("and B was")).to_be_in_viewport()

    rig.yard.statuses.retire(rig.yard.submissions.get(models[2].id), "test", "It lost 9 of 10.")
    expect(page.get_by_role("status").first).to_contain_text("fewer than two live models")
    page.get_by_role("textbox", name="Message").fill("Still there?")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Send")).to_be_disabled()
    assert not models[0].requests

    page.get_by_role("link", name="Leaderboard").click()
    expect(page).to_have_url(f"{rig.url}/#leaderboard/second")
    for shown in (
        page.get_by_text("It lost 9 of 10."),
        page.locator(".badge.inactive"),
        page.locator(".bounds").first,
    ):
        expect(shown).to_be_visible()
    assert "1000" not in page.get_by_role("row").filter(has_text="newcomer").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_the_key_dialog_can_be_cancelled_for_good_and_forgets_a_key(rig, page):
    rig.deploy("bot", "a")
    key = Keys(rig.yard.database).create("owner", Role.ADMIN)
    page.clock.install()
    page.goto(f"{rig.serve().url}/#leaderboard")
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("alert")).to_contain_text("needs a key")
    with page.expect_response("**/arenas"):
        page.clock.run_for(11_000)
    expect(page.get_by_role("dialog")).to_be_hidden()

    page.get_by_role("button", name="Key").click()
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="Models")).to_be_visible()
    page.get_by_role("button", name="Key").click()
    page.get_by_role("button", name="Forget my key").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    expect(page.get_by_role("link", name="Models")).to_be_hidden()


def test_the_api_docs_need_nothing_from_outside(rig, page):
    page.goto(f"{rig.serve().url}/docs")
    page.get_by_text("Create Job").click()
    expect(page.get_by_text("training.learning_rate").first).to_be_visible()
    expect(page.get_by_role("button", name="Authorize", exact=True)).to_be_visible()
