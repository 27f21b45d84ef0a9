"""The status page, in a real browser."""

import re
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.gateways import chat
from tests.support.processes import http
from tests.support.waiting import require_program

pytestmark = pytest.mark.slow
PHONE = {"width": 390, "height": 700}


@pytest.fixture(scope="module")
def browser():
    require_program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        expect.set_options(timeout=30_000)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def proxy(launch_once):
    return launch_once.proxy([launch_once.sim().url])


@pytest.fixture
def show(browser):
    pages, errors = [], []

    def show(gateway, change=None, **options):
        pages.append(page := browser.new_page(**options))
        page.on("pageerror", errors.append)

        def changed(route):
            change(status := route.fetch().json())
            route.fulfill(json=status)

        if change:
            page.route("**/status.json", changed)
        page.goto(f"{gateway.url}/status")
        return page

    yield show
    for page in pages:
        page.unroute_all(behavior="ignoreErrors")
        page.close()
    assert not errors


def updates(page, count=2):
    for _ in range(count):
        page.wait_for_event("requestfinished")


def fleet(count, **changes):
    def change(status):
        [one], change.calls = status["replicas"], getattr(change, "calls", 0) + 1
        figures = {"figures": one["figures"] | {"requests": change.calls}}
        status["replicas"] = [one | figures | changes | {"id": f"m-{n}"} for n in range(count)]
        status["warnings"] = [f"Warning {n}" for n in range(change.calls % 2)]

    return change


def test_two_hundred_replicas_do_not_bury_the_one_that_is_sick(proxy, show):
    def one_is_sick(status):
        fleet(200)(status)
        status["replicas"][187] |= {"ejected": True, "reason": "It fails requests."}

    page = show(proxy, one_is_sick)
    expect(page.locator("#totals")).to_contain_text("199 of 200")
    expect(page.locator("#models tr", has_text="m-187")).to_be_in_viewport()
    expect(page.locator("#models tr", has_text="m-199")).to_be_hidden()


def test_focus_selection_and_an_open_list_survive_the_updates(proxy, show):
    page = show(proxy, fleet(40))
    (summary := page.locator("#models summary")).focus()
    updates(page)
    page.keyboard.press("Enter")
    last = page.locator("#models tr", has_text="m-39")
    last.locator("td").nth(2).select_text()
    selected, running = page.evaluate("getSelection().toString()"), last.locator("td").nth(3)
    expect(running).not_to_have_text(running.inner_text())
    updates(page)
    assert page.evaluate("getSelection().toString()") == selected != ""
    expect(last).to_be_visible()
    expect(summary).to_have_text("40 ready")


def test_a_phone_shows_every_figure_and_whole_words(proxy, show):
    def full(status):
        fleet(3, state="failed", reason="The engine has ended with a long reason. " * 5)(status)
        counts = dict.fromkeys(
            ["requests", "prompt_tokens", "cached_tokens", "completion_tokens"], 24592
        )
        totals = [{"tenant": f"team{n}", "model": m, **counts} for n in range(60) for m in "ab"]
        status["usage"] = {"day": "2027-01-01", "totals": totals}

    page = show(proxy, full, viewport=PHONE)
    expect(page.locator("#usage > article > table tr", has_text="team59")).to_contain_text("49,184")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    shapes = page.locator("#usage > article > table td, #models td, #models pre").evaluate_all(
        "all => all.map(one => [one.tagName, one.getBoundingClientRect().toJSON()])"
    )
    assert all(box["right"] <= PHONE["width"] and box["width"] > 0 for _, box in shapes)
    assert all(box["height"] < 30 for tag, box in shapes if tag == "TD")


def test_a_shared_reason_stands_once_and_a_restart_has_its_reason(proxy, show):
    def stuck(status):
        fleet(40, state="waiting")(status)
        for one in status["replicas"]:
            one["reason"] = f"No node has a GPU for {one['id']}."
        status["models"][0] |= {"reason": "No node has a GPU for m-0.", "wanted": None}
        status["replicas"][39] |= {"state": "ready", "reason": "", "last_failure": "Out of memory."}

    models = show(proxy, stuck).locator("#models")
    expect(models).to_contain_text("m-39: Restarted. Out of memory.")
    assert models.inner_text().count("No node has a GPU") == 1
    assert "unknown how many are wanted" in models.inner_text()


def test_a_target_that_refuses_all_and_misses_show(launch, show):
    file = launch.file(routes=[{"name": "r", "to": "m"}])
    gateway = launch.proxy([launch.sim().url], "-c", file)
    url = f"{gateway.url}/v1/chat/completions"
    for _ in range(3):
        assert http(url, chat(model="r", max_tokens=10**9))[0] == 400
    page = show(gateway)
    expect(page.locator("#routes tbody tr")).to_have_text(re.compile("mrefusing.*0300$"))
    expect(page.locator("#models")).to_contain_text("3 were refused by an engine")
    for minute in range(2):
        http(
            url, chat(f"It is 14:0{minute}. " + "Be brief. " * 200, "Why?", model="r", max_tokens=1)
        )
    expect(page.locator("#models")).to_contain_text(re.compile(r"\d+ for a changed system text"))
    expect(page.locator("#routes tbody tr")).to_contain_text("serving")


def test_old_figures_are_never_shown_as_live(launch, show):
    gateway = launch.proxy([(sim := launch.sim()).url])
    page = show(gateway, viewport={"width": 390, "height": 300})
    rate = page.locator("#totals div", has_text="Requests a second").locator("dd")
    expect(rate).to_have_text("0.0")
    while rate.inner_text() == "0.0":
        http(f"{gateway.url}/v1/chat/completions", chat(max_tokens=4))
    sim.close()
    expect(rate).to_have_text("0.0")
    page.mouse.wheel(0, 1000)
    page.wait_for_function("() => scrollY > 0")
    gateway.process.send_signal(signal.SIGSTOP)
    expect(page.locator("#link")).to_contain_text(re.compile(r"figures are \d+ s old"))
    expect(page.locator("#link")).to_be_in_viewport()
    gateway.process.send_signal(signal.SIGCONT)
    expect(page.locator("#link")).to_contain_text("Live")


def test_a_key_that_is_gone_and_a_sign_in_that_is_cancelled_are_put_in_words(launch, show):
    (keys := launch.folder / "keys").write_text("the-old-key\n")
    gateway = launch.proxy([launch.sim().url], env={"WARMGATE_API_KEYS_FILE": str(keys)})
    page = show(gateway, http_credentials={"username": "anyone", "password": "the-old-key"})
    expect(page.locator("#link")).to_contain_text("Live")
    keys.write_text("a-new-key\n")
    page.get_by_text("Sign in again").click()
    expect(page.locator("h1")).to_have_text("Sign in to see the status")
