import shutil

import pytest

from tests.gateway.rig import Rig


@pytest.fixture
def rig(migrated_home):
    with Rig(migrated_home) as rig:
        yield rig


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running in this thread, so it must end before other modules' tests begin."""
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("THE PAGE IS NOT TESTED: there is no `chromium` on the PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser, rig):
    """Fails the test on a script error, a breach of the content policy, or a request to anywhere else."""
    problems = []

    def keep_home(route):
        if route.request.url.startswith(f"{rig.url}/"):
            return route.continue_()
        problems.append(route.request.url)
        return route.abort()

    with browser.new_context() as context:
        page = context.new_page()
        page.route("**/*", keep_home)
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line.text))
        yield page
    assert problems == []
