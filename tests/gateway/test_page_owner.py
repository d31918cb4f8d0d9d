"""The owner's views in Chromium: aliases, models and the form for a fine-tune.

The tests share one gateway, so each has a name of its own for its models.
"""

import logging
import re
import zipfile

import pytest
from PIL import Image
from playwright.sync_api import expect

from modelyard.chat.classifier import DEFAULT_ENCODER
from modelyard.control.service import Service
from modelyard.control.uploads import uploaded_files
from modelyard.registry.records import Status
from tests.gateway.rig import Rig
from tests.gateway.test_cascade import Desk, knowing
from tests.records import deployed, pending, record_stage

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]
MARKUP = '<img src="static/icon.svg" onload="document.title=1"><b>&amp;</b>'


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """A gateway on which the alias `bot` has a hosted model with a price."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch, Rig(home) as rig:
        patch.setenv("MODELYARD_HOME", str(home))
        patch.setattr("modelyard.gateway.ledger._FLUSH_SECONDS", 0.02)
        patch.setattr("modelyard.gateway.routing._READ_TIMEOUT_SECONDS", 60)
        desk = Desk(rig)
        patch.setitem(vars(rig.yard.settings.automation), "sensor_seconds", 0)
        yield desk


@pytest.fixture
def rig(desk):
    return desk.rig


@pytest.fixture
def service(rig):
    return Service(rig.yard, "test")


def visit(page, rig, address):
    page.goto(f"{rig.url}/#{address}")


def refresh(page):
    """Do what returning to the tab does, in place of waiting for the next refresh."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def buttons(place):
    return place.locator(".content .actions button:visible")


def panel(page, heading):
    return page.locator(".panel", has=page.get_by_role("heading", name=heading))


def figure(page, label):
    return page.locator("dl > div", has=page.get_by_text(label, exact=True)).locator("dd")


def change(page, label, now, afterwards, place=None, amount=None):
    """Press a button, check what its dialog says, and confirm it."""
    (place or page).get_by_role("button", name=label, exact=True).click()
    dialog = page.get_by_role("dialog")
    if amount:
        dialog.get_by_role("spinbutton").fill(amount)
    for side, lines in zip(dialog.locator(".sides ul").all(), (now, afterwards), strict=True):
        expect(side.get_by_role("listitem")).to_contain_text(lines)
        assert side.get_by_role("listitem").count() == len(lines)
    dialog.get_by_role("button", name=label).click()
    expect(dialog).to_be_hidden()


def assert_fits_a_phone(page):
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    assert page.locator(".board").evaluate_all(
        "all => all.every((each) => each.scrollWidth <= each.clientWidth)"
    )
    page.set_viewport_size({"width": 1280, "height": 720})


def test_a_cascade_is_started_on_the_page_which_then_charts_its_share_agreement_and_saving(desk, rig, page):
    desk.successor(knowing(6))
    page.goto(rig.url)
    expect(page).to_have_url(re.compile("#aliases"))
    visit(page, rig, "aliases/bot")
    alone = "bot-v1 answers every request."
    shadowed = [alone, "bot-v2 gets a copy of each, as a shadow.", "proves 80% agreement"]
    change(page, "Start a cascade", [alone], shadowed, amount="80")
    desk.send(10)
    refresh(page)
    expect(figure(page, "Replies that agreed")).to_contain_text("6 of 10")

    desk.send(30)
    desk.send(50)
    refresh(page)
    report = rig.http.get("/api/v1/aliases/bot/report").json()
    expect(page.get_by_role("heading", name="bot-v2 serves as a cascade")).to_be_visible()
    expect(page.locator(".roles li")).to_contain_text(["bot-v2 60.0%", "bot-v1 40.0%"])
    expect(figure(page, "Answered locally")).to_have_text("60.0%of 50 requests")
    assert report["saved"] > 0.01
    saved = pytest.approx(report["saved"], abs=0.001)
    assert float(figure(page, "Saved").inner_text().split()[0]) == saved
    for title in ("Share answered locally", "Agreement", "Saved so far", "Requests"):
        expect(page.get_by_role("img", name=title, exact=True)).to_be_visible()
    savings = page.locator(".chart", has_text="Saved so far")
    savings.locator(".strip").last.hover()
    assert float(savings.locator(".tip:visible").inner_text().split("Saved: ")[1]) == saved
    expect(panel(page, "The latest disagreements").get_by_role("cell", name="wrong").first).to_be_visible()
    assert_fits_a_phone(page)
    visit(page, rig, "models?search=bot-v1")
    expect(page.get_by_role("row", name="fallback")).to_contain_text("needed for a rollback")
    assert_fits_a_phone(page)

    visit(page, rig, "models/bot-v1")
    expect(buttons(page)).to_have_text(
        ["Promote", "Start a canary", "Start a shadow", "Start a cascade", "Pin"]
    )
    visit(page, rig, "aliases/bot")
    cascade = ["bot-v2 gets every request, and answers if it is sure enough.", "bot-v1 answers the rest."]
    change(
        page, "Give it every request", cascade, ["bot-v2 answers every", "bot-v1 answers when that fails."]
    )
    expect(page.get_by_role("heading", name="bot-v2 has taken over")).to_be_visible()


def test_a_failing_canary_says_so_everywhere_and_its_undoing_leaves_a_trace(desk, rig, service, page):
    service.promote(rig.deploy("mine").id)
    rig.deploy("mine", mode=500)
    visit(page, rig, "aliases/mine")
    alone = ["mine-v1 answers every request."]
    split = ["mine-v1 answers 25% of requests.", "mine-v2 answers 75%, as a canary."]
    change(page, "Start a canary", alone, split, amount="75")

    def fail(times):
        while len(rig.endpoints["mine-v2"].requests) < times:
            rig.chat("mine").raise_for_status()
        desk.settle()
        refresh(page)

    fail(7)
    expect(figure(page, "Requests that it failed")).to_have_text("7 of 7")
    visit(page, rig, "models?search=mine-v2")
    expect(page.get_by_role("cell", name="As a canary it failed 7 of 7 requests.")).to_be_visible()
    page.get_by_role("link", name="mine-v2").click()
    expect(figure(page, "Requests in the last 24 hours")).to_have_text("77 failed")
    change(page, "End the canary", split, alone)
    undone = "The canary mine-v2 was undone.As a canary it failed 7 of 7 requests."
    expect(panel(page, "History").get_by_role("row").nth(1)).to_contain_text(undone)

    # The sensor undoes the next one while the dialog is open. Confirming must not roll the alias back as well.
    page.get_by_role("link", name="Its alias").click()
    expect(page.get_by_role("heading", name="mine-v2 was undone as a canary")).to_be_visible()
    change(page, "Start a canary", alone, split, amount="75")
    page.get_by_role("button", name="End the canary").click()
    fail(7 + 40)
    page.get_by_role("dialog").get_by_role("button", name="End the canary").click()
    expect(page.get_by_role("alert")).to_contain_text("has just changed, so nothing was done")
    expect(figure(page, "Requests that it failed")).to_have_text("40 of 40")
    expect(panel(page, "History").get_by_role("row").nth(1)).to_contain_text("40 of its 40 requests failed")


def test_an_alias_is_promoted_shadowed_rolled_back_and_removed_with_only_the_buttons_that_work(rig, page):
    for _ in range(2):
        rig.deploy("desk")
    first, second = (
        page.locator(".versions li", has=page.get_by_role("link", name=f"desk-v{n}")) for n in "12"
    )
    nobody, one, two = ["requests for “desk” fail"], ["desk-v1 answers every"], ["desk-v2 answers every"]
    visit(page, rig, "aliases/desk")
    expect(buttons(page)).to_have_text(["Promote", "Promote"])
    change(page, "Promote", nobody, one, first)
    expect(buttons(page)).to_have_text(
        ["Unpromote", "Promote", "Start a canary", "Start a shadow", "Start a cascade"]
    )
    shadowed = [*one, "desk-v2 gets a copy"]
    change(page, "Start a shadow", one, shadowed)
    change(page, "End the shadow", shadowed, one)
    change(page, "Promote", one, two, second)
    expect(first).to_contain_text("needed for a rollback")
    expect(second).not_to_contain_text("needed for a rollback")

    visit(page, rig, "models/desk-v2")
    expect(buttons(page)).to_have_text(["Roll back", "Pin"])
    change(page, "Roll back", two, one)
    change(page, "Promote", one, two)
    visit(page, rig, "models/desk-v1")
    page.get_by_role("button", name="Deactivate").click()
    expect(page.get_by_role("dialog")).to_contain_text("A rollback of “desk” needs this version")
    page.get_by_role("button", name="Go back").click()
    assert rig.yard.submissions.get("desk-v1").status is Status.DEPLOYED
    change(page, "Deactivate", ["It is deployed"], ["It is inactive"])

    page.get_by_role("link", name="Its alias").click()
    expect(page.get_by_text("A rollback needs desk-v1, which is inactive.")).to_be_visible()
    expect(buttons(page)).to_have_text(["Unpromote"])
    change(page, "Unpromote", two, nobody)
    expect(panel(page, "History").locator("td.prose")).to_have_text(
        [
            "desk-v2 was unpromoted.",
            "desk-v2 was promoted in place of desk-v1.",
            "Rolled back from desk-v2 to desk-v1.",
            "desk-v2 was promoted in place of desk-v1.",
            "The shadow desk-v2 was ended.",
            "desk-v2 became a shadow.",
            "desk-v1 was promoted.",
        ]
    )


def test_a_view_that_cannot_be_refreshed_claims_no_status_and_offers_no_button(rig, service, page):
    service.promote(rig.deploy("calm", "calm").id)
    status = page.locator(".badge.deployed:visible")
    for address in ("models/nobody-v1", "aliases/nobody", "models/%"):
        visit(page, rig, "models/calm-v1")
        expect(buttons(page)).to_have_text(["Pin"])
        visit(page, rig, address)
        expect(page.get_by_role("alert")).to_be_visible()
        assert page.locator("main").inner_text() == ""

    for address in ("leaderboard/calm", "models?search=calm", "aliases/calm", "models/calm-v1"):
        visit(page, rig, address)
        expect(status).to_have_count(1)
        page.route("**/api/**", lambda route: route.abort())
        refresh(page)
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached. This is how things stood at")
        assert (status.count(), buttons(page).count()) == (0, 0)
        page.unroute("**/api/**")
        refresh(page)
        expect(status).to_have_count(1)
        expect(page.get_by_role("alert")).to_be_hidden()

    # While the supervisor holds the socket of a gateway that is down, requests wait and are not refused.
    page.clock.install()
    page.route("**/api/**", lambda route: None)
    refresh(page)
    page.clock.run_for(9000)
    expect(page.get_by_role("alert")).to_contain_text("The gateway is not answering.")
    assert status.count() == 0


def test_a_file_that_is_fixed_and_chosen_again_is_the_one_submitted(rig, page, tmp_path):
    file, fixed = (
        tmp_path / "chats.csv",
        f"prompt,completion\nHi,{MARKUP.replace(chr(34), '')}\nBye,So long\n",
    )
    file.write_text(fixed.removesuffix("So long\n"))
    visit(page, rig, "new")
    page.get_by_label("Training data").set_input_files(file)
    expect(page.locator(".callout.warning")).to_contain_text("1 of 2 rows cannot be usedRow 2:")
    page.get_by_label("Train without the bad rows").check()
    file.write_text(fixed)
    page.get_by_label("Training data").set_input_files(file)
    expect(page.get_by_text("2 rows can be used.")).to_be_visible()
    assert page.locator("main :is(img, b)").count() == 0
    page.get_by_label("Name").fill("fixed")
    page.get_by_label("Base model").fill("org/base")
    page.get_by_role("button", name="Submit").click()

    expect(figure(page, "Base model")).to_have_text("org/base")
    expect(figure(page, "Dataset")).to_have_text("chats.csv")
    spec = rig.yard.submissions.get("fixed-v1").document
    assert (uploaded_files(rig.yard, spec["dataset"])[file.name].read_text(), spec["skip_bad_rows"]) == (
        fixed,
        False,
    )
    change(page, "Cancel", ["It is being built."], ["It is cancelled"])
    expect(buttons(page)).to_have_text(["Retry", "Tear down"])
    page.get_by_role("link", name="Fine-tune").click()
    expect(page.get_by_role("button", name="Submit")).to_be_disabled()


def test_the_columns_of_a_csv_are_picked_and_a_closed_set_gets_an_encoder(rig, page, tmp_path):
    rows = (f"{number},Ticket number {number},{('Billing', 'Returns')[number % 2]}\n" for number in range(12))
    (tmp_path / "tickets.csv").write_text("Nr,Ticket Body,Routed to\n" + "".join(rows))
    visit(page, rig, "new")
    page.get_by_label("Training data").set_input_files(tmp_path / "tickets.csv")
    expect(page.get_by_text("Say above which column holds what.")).to_be_visible()
    expect(page.get_by_text("Billing · Returns · Billing")).to_be_visible()
    page.get_by_label("Nr").select_option("What the user says")
    expect(page.get_by_text("Those columns are not enough")).to_be_visible()
    expect(page.get_by_role("button", name="Submit")).to_be_disabled()
    page.get_by_label("Ticket Body").select_option("What the user says")
    page.get_by_label("Routed to").select_option("The label")
    expect(page.get_by_text("a closed set of 2 labels")).to_contain_text(DEFAULT_ENCODER)
    expect(page.get_by_role("cell", name="Ticket number 3")).to_be_visible()
    expect(page.get_by_label("Base model")).to_have_value(DEFAULT_ENCODER)
    assert_fits_a_phone(page)
    page.get_by_label("Name").fill("tickets")
    page.get_by_role("button", name="Submit").click()

    expect(figure(page, "Base model")).to_have_text(DEFAULT_ENCODER)
    columns = rig.yard.submissions.get("tickets-v1").document["columns"]
    assert {role: name.lower() for role, name in columns.items() if name} == {
        "prompt": "ticket body",
        "label": "routed to",
    }


def test_rows_are_chosen_together_with_a_zip_file_of_their_pictures(rig, page, tmp_path):
    (rows := tmp_path / "shapes.csv").write_text(
        "prompt,image,completion\nWhat is it?,red.png,A red square.\n"
    )
    with (
        zipfile.ZipFile(pictures := tmp_path / "all.zip", "w") as archive,
        archive.open("red.png", "w") as file,
    ):
        Image.new("RGB", (32, 32), "red").save(file, "PNG")
    visit(page, rig, "new")
    page.get_by_label("Training data").set_input_files([pictures, rows])
    expect(page.get_by_role("img", name="A picture in this row")).to_have_js_property("naturalWidth", 32)
    (other := tmp_path / "more.csv").write_text(rows.read_text())
    page.get_by_label("Training data").set_input_files([rows, other])
    expect(page.locator(".callout.error")).to_contain_text("Choose one file of rows")
    expect(page.get_by_role("button", name="Submit")).to_be_disabled()


def test_training_is_drawn_as_it_goes_without_moving_the_reader(rig, page, monkeypatch):
    from resources.reporting import StageReporter

    monkeypatch.setattr("resources.reporting._POLL_SECONDS", -1)
    model = pending(rig.yard, "learner")
    reporter = StageReporter(logging.getLogger("run"), rig.yard, model, "adapter", lambda: None)
    reporter.progress("Fetching model.safetensors", 100_663_296, 269_060_552, seconds_left=130)
    for number in range(60):
        reporter.info(f"Line {number}")
    reporter.warn(MARKUP)
    visit(page, rig, "models/learner-v1")
    expect(page.get_by_text("Adapter: Fetching model.safetensors, 37%, 2 min left")).to_be_visible()
    expect(page.locator(".callout.warning")).to_have_text(f"1 warning{MARKUP}")
    assert not re.search(r"100,?663", page.locator("main").inner_text())

    def train(steps):
        for step in steps:
            reporter.progress("training", step, 900, loss=2 / step)
        refresh(page)
        expect(page.get_by_text(f"Adapter: training, step {steps[-1]} of 900").first).to_be_visible()
        return page.get_by_role("img", name="Loss by step").locator(".line").get_attribute("d").count("L") + 1

    log, cancel = page.locator(".log"), page.get_by_role("button", name="Cancel")
    cancel.focus()
    log.evaluate("log => log.scrollTo(0, 100)")
    assert train(range(1, 4)) == 3
    log.scroll_into_view_if_needed()
    position = page.evaluate("scrollY")
    assert train(range(4, 211)) == 105  # every other step, once there are too many to keep
    expect(cancel).to_be_focused()
    assert (log.evaluate("log => log.scrollTop"), page.evaluate("scrollY")) == (100, position)
    assert position > 0

    rig.yard.submissions.set_progress(model, None)
    curves = {"losses": [[1, 2.0], [9, 0.5]], "held_out_losses": [[9, 0.7]]}
    record_stage(rig.yard, model, "adapter", held_out_accuracy=0.9291, **curves)
    record_stage(rig.yard, model, "dataset", rows=3080, labels=77, duplicates=4)
    record_stage(
        rig.yard, model, "quantized_checkpoint", checkpoint={"size_bytes": 144_810_656}, gate={"passed": True}
    )
    failure = {"id": "1", "prompt": "Hi", "expected": "Right", "reply": "Wrong"}
    record_stage(rig.yard, model, "evaluation", passed=True, reason="Half.", failures=[failure])
    refresh(page)
    expect(figure(page, "Held-out accuracy")).to_have_text("92.9%")
    expect(figure(page, "Size")).to_contain_text("145 MB")
    expect(page.locator(".callout.warning")).to_contain_text("4 rows repeat an earlier one.")
    expect(page.get_by_text("Wrong", exact=True)).to_be_visible()
    assert not re.search(r"[a-z]_[a-z]|true|null|undefined|NaN", page.locator("main").inner_text())
    assert_fits_a_phone(page)


def test_the_list_of_models_is_searched_and_sorted_and_keeps_both(rig, service, page):
    for accuracy, description in ((0.5, "first try"), (0.9, MARKUP), (None, "torn"), (0.7, "second try")):
        model = deployed(rig.yard, "sorted", description=description)
        record_stage(rig.yard, model, "adapter", held_out_accuracy=accuracy)
    service.act("sorted-v3", "teardown")
    visit(page, rig, "models")

    def expect_versions(numbers):
        expect(page.locator("#models-view td.model a")).to_have_text([f"sorted-v{each}" for each in numbers])

    page.get_by_role("searchbox").fill("Sorted")
    expect_versions("4321")
    expect(page.locator(".badge.torndown")).to_have_text("torn down")
    for column, order in (("Held-out accuracy", "2413"), ("Held-out accuracy", "1423"), ("Model", "1234")):
        page.get_by_role("button", name=column).click()
        expect_versions(order)
    assert page.locator("main :is(img, b)").count() == 0
    assert_fits_a_phone(page)

    page.get_by_role("searchbox").fill("try sorted")
    deployed(rig.yard, "sorted", description="third try")
    refresh(page)
    expect_versions("145")
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.get_by_role("link", name="sorted-v4").click()
    expect(figure(page, "Held-out accuracy")).to_have_text("70.0%")
    page.go_back()
    expect_versions("145")
