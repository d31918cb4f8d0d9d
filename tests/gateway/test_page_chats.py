"""The page's chat, battles and feedback, in Chromium. The tests share one gateway, and each has models of its own."""

import base64
import io
import json
import random
import shutil
import time
from functools import partial

import pytest
from PIL import Image
from playwright.sync_api import expect

from modelyard.control.intake import submit
from modelyard.control.promotion import promote
from modelyard.control.suspects import suspects_of
from modelyard.core.documents import Document
from modelyard.evaluation.agreement import differences
from modelyard.installation.snapshots import row_corrections
from modelyard.registry.keys import Keys, Role
from modelyard.registry.request_log import Exchange
from modelyard.registry.votes import Ballot
from tests.conftest import pretrained
from tests.control.test_suspects import OPENINGS, TOPICS, WRONG, save
from tests.gateway.rig import HELLO, Rig
from tests.gateway.test_page import MARKUP, say
from tests.homes import wait_until
from tests.records import record_stage

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]

PHONE = {"width": 340, "height": 700}
STEPS = """Do **this**:

1. Open it.
   - Lift the lid.
   - Look inside.
2. Run this:
   ````md
   ```sh
   ls
   ```
   ````
3. Close it.
   - Gently.

| Item | Cost | Due | Why |
| --- | ---: | --- | --- |
| Rent | $1,234,567.89 | 2031-01-15 | It is owed for the warehouse and for the yard behind it |
"""


@pytest.fixture(scope="module")
def rig(tmp_path_factory, empty_registry):
    home = tmp_path_factory.mktemp("page")
    shutil.copy(empty_registry, home)
    with Rig(home) as rig:
        rig.key = Keys(rig.yard.database).create("owner", Role.ADMIN)
        rig.configure(gateway={"log_requests_days": 1})
        rig.yard.refresh_settings()
        rig.serve().http.headers["authorization"] = f"Bearer {rig.key}"
        yield rig


@pytest.fixture
def visit(rig, page):
    def visit(address, key=rig.key):
        rig.gateway.directory.expire()
        page.add_init_script(f"sessionStorage.setItem('modelyard.key', {json.dumps(key)})")
        page.goto(f"{rig.url}/#{address}")

    return visit


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def until(page, condition):
    """Playwright lets the page's requests through only while it is being called."""
    wait_until(lambda: page.wait_for_timeout(20) or condition())


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= document.documentElement.clientWidth")


# Chats and battles.


def test_markdown_keeps_its_steps_its_code_and_its_numbers(rig, page, visit):
    bot = rig.deploy("steps")
    bot.text = STEPS
    page.set_viewport_size(PHONE)
    visit(f"chat/{bot.id}")
    say(page, "How?")
    expect(page.locator(".text > ol > li")).to_have_count(3)
    assert page.locator(".text > ol > li > ul > li").count() == 3
    assert page.locator(".text pre").text_content() == "```sh\nls\n```"
    lines = "cell => { const all = new Range(); all.selectNodeContents(cell); return all.getClientRects().length; }"
    for number in ("$1,234,567.89", "2031-01-15"):
        assert page.get_by_role("cell", name=number).evaluate(lines) == 1
    expect(page.get_by_role("cell", name="$1,234,567.89")).to_have_css("text-align", "right")
    assert fits(page)


def test_a_reply_never_becomes_markup_or_loads_a_picture_and_is_readable_unformatted(rig, page, visit):
    bot = rig.deploy("sly")
    bot.text = f"{MARKUP}\n\n[a](javascript:alert(1)) ![A cat]({rig.url}/cat.png) **Bold**"
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    visit(f"chat/{bot.id}")
    say(page, "Hello")
    expect(page.locator(".text strong")).to_have_text("Bold")
    assert page.locator(".text p").all_text_contents() == [MARKUP, "[a](javascript:alert(1)) A cat Bold"]
    expect(page.locator(".text a")).to_have_attribute("href", f"{rig.url}/cat.png")
    assert (page.locator("main :is(img, script, b)").count(), page.title()) == (0, "modelyard")
    assert not [url for url in fetched if "cat.png" in url]

    page.route("**/markdown", lambda route: route.abort())
    page.reload()
    expect(page.locator(".text")).to_have_text(bot.text)


def test_a_regenerate_that_fails_or_is_stopped_leaves_the_reply(rig, page, visit):
    bot = rig.deploy("again")
    bot.text = "The first."
    visit(f"chat/{bot.id}")
    say(page, "Hello")
    expect(page.get_by_role("button", name="Regenerate")).to_be_visible()
    bot.text = "The second."
    for bot.mode in (400, "cut"):
        press(page, "Regenerate")
        expect(page.get_by_role("alert")).to_be_visible()
        expect(page.locator(".text")).to_have_text("The first.")

    bot.mode = "ok"
    bot.flowing.clear()
    for interrupt in (lambda: press(page, "Stop"), page.reload):
        press(page, "Regenerate")
        expect(page.locator(".text")).to_have_text("The")
        interrupt()
        expect(page.locator(".text")).to_have_text("The first.")
    bot.flowing.set()
    press(page, "Regenerate")
    expect(page.locator(".text")).to_have_text("The second.")
    expect(page.get_by_role("textbox", name="Message")).to_be_empty()
    assert [request["messages"] for request in bot.requests] == [HELLO] * 6


def test_each_model_keeps_its_conversation_through_back_and_a_reload(rig, page, visit):
    one, other = rig.deploy("one"), rig.deploy("other")
    one.text, other.text = "From one.", "Partly"
    other.flowing.clear()
    visit(f"chat/{one.id}")
    say(page, "Hello")
    expect(page.locator(".text")).to_have_text("From one.")
    page.goto(f"{rig.url}/#chat/{other.id}")
    expect(page.get_by_text("Say something to begin.")).to_be_visible()
    say(page, "And you?")
    expect(page.locator(".text")).to_have_text("Par")

    page.go_back()
    expect(page.locator(".text")).to_have_text("From one.")
    page.reload()
    page.get_by_role("combobox", name="Model").select_option(other.id)
    expect(page.locator(".text")).to_have_text("Par")
    expect(page.get_by_text("It broke off before its end.")).to_be_visible()
    press(page, "Start over")
    expect(page.locator(".text")).to_have_count(0)
    page.get_by_role("combobox", name="Model").select_option(one.id)
    expect(page.locator(".text")).to_have_text("From one.")


def test_a_thumb_and_its_comment_outlast_a_reload(rig, page, visit):
    def stored():
        return [(each["up"], each["comment"]) for each in rig.yard.votes.thumbs_of(bot.id, 9)]

    bot = rig.deploy("rated")
    visit(f"chat/{bot.id}")
    say(page, "Hello")
    press(page, "Bad reply")
    page.get_by_label("Comment").fill("Too curt.")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Saved")).to_be_visible()
    page.reload()
    expect(page.get_by_role("button", name="Bad reply")).to_have_attribute("aria-pressed", "true")
    press(page, "Bad reply")
    expect(page.get_by_label("Comment")).to_be_visible()
    expect(page.get_by_label("Comment")).to_have_value("Too curt.")
    assert stored() == [(False, "Too curt.")]

    page.get_by_label("Comment").clear()
    press(page, "Save")
    until(page, lambda: stored() == [(False, None)])


def test_only_a_message_spends_the_keys_limit(rig, page, visit):
    bot, _ = rig.deploy("thrifty", "thrift"), rig.deploy("frugal", "thrift")
    bot.text = "**Still** here."
    keys = Keys(rig.yard.database)
    key = keys.create("trial", Role.CHAT, requests_per_minute=1)
    answers = []

    def has_refreshed(path):
        page.clock.run_for(5000)
        return sum(path in each.url for each in answers) >= 3

    page.on("response", lambda response: answers.append(response))
    page.clock.install()
    visit("battle/thrift", key)
    polled = {"battle": "/arenas", "leaderboard": "/leaderboard?", f"chat/{bot.id}": "/v1/models"}
    for view, path in polled.items():
        page.goto(f"{rig.url}/#{view}")
        until(page, partial(has_refreshed, path))
    say(page, "Hello")
    expect(page.locator(".text strong")).to_have_text("Still")
    assert 429 not in [each.status for each in answers]
    say(page, "One too many")
    expect(page.get_by_role("alert")).to_contain_text("limit of 1 a minute")
    assert rig.http.get("/api/v1/arenas", headers={"authorization": f"Bearer {key}"}).status_code == 429


def test_a_battle_that_hangs_can_be_stopped_and_asked_again(rig, page, visit):
    slow, quick = rig.deploy("slow", "hung"), rig.deploy("quick", "hung")
    slow.flowing.clear()
    visit("battle/hung")
    say(page, "Anyone?")
    until(page, lambda: slow.requests)
    press(page, "Stop")
    until(page, lambda: slow.disconnects == 1)
    expect(page.get_by_role("textbox", name="Message")).to_have_value("Anyone?")
    expect(page.get_by_role("alert")).to_be_hidden()

    slow.flowing.set()
    press(page, "Send")
    press(page, "A is better")
    expect(page.get_by_text("Your vote counts.")).to_be_visible()
    slow.mode = quick.mode = 400
    press(page, "Regenerate")
    expect(page.get_by_role("alert")).to_be_visible()
    expect(page.get_by_text("Your vote counts.")).to_be_visible()


def test_a_long_name_keeps_its_version_on_a_phone(rig, page, visit):
    name = "customer_support_assistant_for_billing_and_refunds"
    one, other = rig.deploy(name, "long"), rig.deploy(name, "long")
    rig.yard.votes.add("long", [Ballot(one.id, other.id, "a")])
    is_whole = """node => [node, node.closest("td, header, label")].every(
        each => each.scrollWidth <= each.clientWidth + 1 && each.getBoundingClientRect().right <= innerWidth)"""
    page.set_viewport_size(PHONE)
    visit(f"chat/{other.id}")
    say(page, "Hello")
    expect(page.locator(".name")).to_have_text(other.id)
    assert page.locator(".name").evaluate(is_whole)
    chooser = page.get_by_role("combobox", name="Model")
    assert chooser.evaluate(is_whole)
    assert (
        chooser.bounding_box()["height"] > 1.3 * page.get_by_text("Start over").last.bounding_box()["height"]
    )
    page.goto(f"{rig.url}/#leaderboard/long")
    assert page.get_by_role("cell", name=other.id).evaluate(is_whole)
    assert fits(page)


# Pictures.


def picture_file(name, size, **options):
    Image.new("RGB", size, "teal").save(data := io.BytesIO(), name.rpartition(".")[2], **options)
    return {"name": name, "mimeType": f"image/{name.rpartition('.')[2]}", "buffer": data.getvalue()}


def attach(page, *files):
    with page.expect_file_chooser() as choosing:
        press(page, "Attach a picture")
    choosing.value.set_files(files)


def pictures_in(message):
    urls = [part["image_url"]["url"] for part in message["content"] if part["type"] == "image_url"]
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


def test_a_chat_takes_pictures_and_gives_them_back_if_it_fails(rig, page, visit):
    bot = rig.deploy("seer", mode=400)
    sideways = Image.Exif()
    sideways[0x0112] = 6
    small, photo = picture_file("a.png", (40, 30)), picture_file("b.jpeg", (4096, 1024), exif=sideways)
    visit(f"chat/{bot.id}")
    attach(page, {"name": "notes.png", "mimeType": "image/png", "buffer": b"No picture"})
    expect(page.get_by_role("alert")).to_contain_text("notes.png cannot be read as a picture")
    attach(page, small, photo, small)
    expect(page.locator(".previews img")).to_have_count(3)
    press(page, "Remove the picture")
    say(page, "What are these?")
    expect(page.get_by_role("alert")).to_be_visible()
    expect(page.locator(".previews img")).to_have_count(2)

    bot.mode = "ok"
    press(page, "Send")
    expect(page.get_by_role("button", name="Good reply")).to_be_visible()
    page.reload()
    expect(page.locator(".question img").first).to_have_js_property("naturalWidth", 40)
    say(page, "Sure?")
    until(page, lambda: len(bot.requests) == 3)
    first, _, last = bot.requests[-1]["messages"]
    as_it_was, scaled = pictures_in(first)
    assert (as_it_was, Image.open(io.BytesIO(scaled)).size) == (small["buffer"], (512, 2048))
    assert (first["content"][-1]["text"], last["content"]) == ("What are these?", "Sure?")


def test_pictures_that_a_tab_cannot_keep_cost_the_chat_none_of_its_text(rig, page, visit):
    bot = rig.deploy("roomy")
    bot.text = "Noise."
    Image.frombytes("RGB", (570, 570), random.Random(0).randbytes(570 * 570 * 3)).save(
        noise := io.BytesIO(), "png"
    )
    visit(f"chat/{bot.id}")
    attach(page, *[{"name": "noise.png", "mimeType": "image/png", "buffer": noise.getvalue()}] * 5)
    say(page, "What are these?")
    expect(page.get_by_role("button", name="Good reply")).to_be_visible()
    page.reload()
    expect(page.locator(".question")).to_contain_text("no room to keep the pictures")
    expect(page.locator(".text")).to_have_text("Noise.")


def test_a_pasted_picture_reaches_both_sides_of_a_battle_and_feedback_shows_it(rig, page, visit):
    paste = """(box, bytes) => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(bytes)], "shot.png", {type: "image/png"}));
        box.dispatchEvent(new ClipboardEvent("paste", {clipboardData}));
    }"""
    sides, shot = (
        [rig.deploy(name, "sight") for name in ("hawk", "mole")],
        picture_file("a.png", (40, 30))["buffer"],
    )
    visit("battle/sight")
    page.get_by_role("textbox", name="Message").evaluate(paste, list(shot))
    say(page, "")
    press(page, "A is better")
    assert [pictures_in(side.requests[0]["messages"][0]) for side in sides] == [[shot]] * 2
    press(page, "Bad reply")
    expect(page.get_by_label("Comment").last).to_be_visible()

    page.goto(f"{rig.url}/#feedback/down/sight")
    expect(page.locator(".review img")).to_have_js_property("naturalWidth", 40)


def test_feedback_shows_the_picture_of_a_logged_request(rig, page, visit):
    bot = rig.deploy("clerk")
    url = f"data:image/jpeg;base64,{base64.b64encode(picture_file('a.jpeg', (64, 48))['buffer']).decode()}"
    rig.gateway.directory.expire()
    asked = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    id = rig.chat(bot.id, asked).json()["id"]
    assert "picture:" in str(wait_until(lambda: rig.yard.requests.get(id)).exchange.request)
    visit(f"feedback/all/{bot.id}")
    expect(page.locator(".review img")).to_have_js_property("naturalWidth", 64)


# Feedback.


def log(rig, model, *texts):
    """Log a request for each text, the first as the newest, and return their ids."""
    now, reply = time.time(), {"role": "assistant", "content": "As said."}
    chats = ({"messages": [{"role": "user", "content": text}]} for text in texts)
    exchanges = [
        Exchange(f"{model}-{age}", model, f"model:{model}", chat, reply, True, 1, now - age)
        for age, chat in enumerate(chats)
    ]
    rig.yard.requests.add(exchanges, 1)
    return [each.id for each in exchanges]


def test_feedback_pages_past_a_hundred_and_searches_them_all(rig, page, visit):
    bot = rig.deploy("busy")
    texts = [*(f"Question {number}." for number in range(109)), "A 50% off/on & #1 needle"]
    log(rig, bot.id, *texts)
    visit("feedback")
    page.get_by_role("combobox", name="Model").select_option(bot.id)
    expect(page).to_have_url(f"{rig.url}/#feedback/all/{bot.id}")
    for shown in (25, 50, 75, 100):
        expect(page.locator(".review")).to_have_count(shown)
        press(page, "Show more")
    expect(page.locator(".review .user p")).to_have_text(texts)
    expect(page.get_by_role("button", name="Show more")).to_be_hidden()

    page.keyboard.press("/")
    page.keyboard.type("50% OFF/on & #1\n")
    expect(page.locator(".review .user p")).to_have_text(texts[-1:])
    page.reload()
    expect(page.locator(".review .user p")).to_have_text(texts[-1:])
    page.go_back()
    expect(page.locator(".review")).to_have_count(25)


def test_feedback_shows_a_whole_chat_with_its_calls(rig, page, visit):
    def call(id, city):
        return {
            "id": id,
            "type": "function",
            "function": {"name": "weather", "arguments": f'{{"city": "{city}"}}'},
        }

    bot = rig.deploy("agent")
    elsewhere = {"type": "image_url", "image_url": {"url": f"{rig.url}/static/icon.svg"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": MARKUP}, elsewhere]},
        {"role": "assistant", "content": None, "tool_calls": [call("1", "Oslo")]},
        {"role": "tool", "tool_call_id": "1", "content": "Snow"},
    ]
    request = {"messages": messages, "tools": [{"type": "function", "function": {"name": "weather"}}]}
    reply = {"role": "assistant", "content": "", "tool_calls": [call("2", "Rome")]}
    malformed = {"messages": [{"role": {}, "content": [None, 3], "tool_calls": [None, 4]}], "tools": [None]}
    nothing, route = {"role": "assistant", "content": ""}, f"model:{bot.id}"
    exchanges = [
        Exchange("called", bot.id, route, request, reply, True, 1, time.time()),
        Exchange(
            "odd", bot.id, route, malformed, nothing, False, 1, time.time() - 1, "refused", 400, "No role."
        ),
    ]
    rig.yard.requests.add(exchanges, 1)
    page.set_viewport_size(PHONE)
    visit(f"feedback/all/{bot.id}")
    whole, refused = page.locator(".review").first, page.locator(".review").last
    expect(whole.locator("small")).to_have_text(
        ["System", "User", "Assistant", "Tool result: weather", "Reply"]
    )
    expect(whole.locator(".call")).to_have_text(['weather({"city": "Oslo"})', 'weather({"city": "Rome"})'])
    for text in ("Tools offered: weather", "Be brief.", MARKUP, "Snow", "A picture that is not kept here"):
        expect(whole.get_by_text(text)).to_be_visible()
    expect(refused).to_contain_text("No role.")
    assert (refused.get_by_role("button").count(), page.locator("main :is(img, script, b)").count()) == (0, 0)
    assert fits(page)


def test_thumbs_down_are_corrected_by_keyboard(rig, page, visit):
    bot = rig.deploy("curt")
    ids = log(rig, bot.id, *(f"Question {number}." for number in range(28)))
    for id in ids[1:]:
        rig.yard.votes.thumb(id, bot.id, None, False, "Too curt.", "voter")
    visit(f"feedback/all/{bot.id}")
    page.get_by_role("link", name="Thumbs down").click()
    cards = page.locator(".review")
    expect(cards.first).to_contain_text("Too curt.")
    page.keyboard.type("je")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("says the same as the reply")
    page.keyboard.press("Control+a")
    page.keyboard.type("A fair, kind joke.")
    page.keyboard.press("Control+Enter")
    expect(cards.nth(1)).to_be_focused()
    assert rig.yard.requests.get(ids[1]).correction == "A fair, kind joke."

    page.keyboard.type("eNever mind")
    page.keyboard.press("Escape")
    page.keyboard.type("ku")
    expect(page.get_by_text("Corrected to")).to_be_hidden()
    assert [rig.yard.requests.get(id).correction for id in ids[1:3]] == [None, None]
    page.keyboard.type("j" * 25)
    expect(cards.nth(25)).to_be_focused()
    expect(cards.nth(25)).to_be_in_viewport()

    for id in ids[1:-1]:
        rig.yard.requests.correct(rig.yard.requests.get(id).exchange, "Done.")
    page.reload()
    expect(page.locator(".review .user p")).to_have_text(["Question 27."])


def test_proposals_are_accepted_and_rejected_by_keyboard(rig, page, visit):
    bot = rig.deploy("advised")
    ids = log(rig, bot.id, "First", "Second", "Third")
    for id in ids[:2]:
        rig.yard.votes.thumb(id, bot.id, None, False, None, "voter")
        rig.yard.requests.propose(rig.yard.requests.get(id).exchange, MARKUP)
    visit(f"feedback/proposals/{bot.id}")
    expect(page.locator(".verdict p")).to_have_text([MARKUP] * 2)
    page.keyboard.type("ja")
    expect(page.locator(".review").last).to_be_focused()
    page.keyboard.type("r")
    expect(page.get_by_role("button", name="Reject")).to_have_count(0)
    assert [rig.yard.requests.get(id).correction for id in ids] == [MARKUP, None, None]
    page.reload()
    expect(page.get_by_text("No correction is waiting.")).to_be_visible()


def test_a_disagreement_shows_the_other_reply_which_one_key_takes(rig, page, visit):
    old, new = rig.deploy("till"), rig.deploy("till")
    old.text, new.text = '{"shop": "Lidl", "total": 12}', '{"shop": "Lidl", "total": 21}'
    promote(rig.yard, old.id, "test")
    promote(rig.yard, new.id, "test", shadow=True)
    rig.gateway.directory.expire()
    id = rig.chat("till").json()["id"]
    wait_until(lambda: rig.http.get("/api/v1/requests?model=till&disagreed=true").json())
    visit("feedback/disagreements/till")
    expect(page.locator(".differences tr > *")).to_have_text(["Field", new.id, "Reply", "total", "21", "12"])
    page.keyboard.type("ja")
    expect(page.get_by_text("Corrected to")).to_be_visible()
    assert rig.yard.requests.get(id).correction == new.text


def test_suspect_rows_take_their_likelier_reply_by_keyboard(
    rig, page, visit, tiny_llama, tmp_path, monkeypatch
):
    rows = [(f"{start} {text}", label) for label in TOPICS for text in TOPICS[label] for start in OPENINGS]
    labelled = [{"text": text, "label": WRONG.get(row, label)} for row, (text, label) in enumerate(rows, 1)]
    spec = {
        "name": "sorter",
        "base_model": str(tiny_llama),
        "dataset": str(save(tmp_path / "t.csv", labelled)),
    }
    [submission] = submit(rig.yard, Document(spec, "spec"), "test", folder=tmp_path)
    # The list is stored, so the gateway's worker finds it, and need not download the encoder again.
    encoder = pretrained("sentence-transformers/all-MiniLM-L6-v2")
    monkeypatch.setattr("modelyard.control.suspects.model_folder", lambda *_: encoder)
    first = suspects_of(rig.yard, submission.id)[0]

    visit("feedback/suspects")
    expect(page.get_by_text("Choose a version of a model")).to_be_visible()
    page.get_by_role("combobox", name="Model").select_option(submission.id)
    card = page.locator(".review").first
    expect(card).to_contain_text(f"t.csv, row {first.row}")
    expect(card.locator(".message p")).to_have_text([first.text, WRONG[first.row], rows[first.row - 1][1]])
    page.keyboard.type("ja")
    expect(card).to_contain_text("Corrected to")
    assert [each["content"] for each in row_corrections(rig.yard).values()] == [rows[first.row - 1][1]]
    page.keyboard.type("k")
    card.press("u")
    until(page, lambda: not row_corrections(rig.yard))


def test_an_evaluations_failures_show_only_the_fields_that_differ(rig, page, visit):
    expected, reply = (
        '{"shop": "Lidl", "paid": {"total": 12, "by": "card"}}',
        '{"shop": "Lidl", "paid": {"total": 21}}',
    )
    found = [each.model_dump() for each in differences(expected, reply)]
    failure = {"id": "1", "prompt": MARKUP, "expected": expected, "reply": reply, "differences": found}
    submission = rig.yard.submissions.get(rig.deploy("graded").id)
    record_stage(rig.yard, submission, "evaluation", passed=False, reason="Few.", failures=[failure] * 21)
    visit(f"models/{submission.id}")
    cells = page.locator(".failure").first.locator("td")
    expect(cells).to_have_text(["paid.total", "12", "21", "paid.by", '"card"', "absent"])
    press(page, "Show more (1 left)")
    expect(page.locator(".failure .prompt")).to_have_text([MARKUP] * 21)
