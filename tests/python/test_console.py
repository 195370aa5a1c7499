"""The console in headless Chromium. With FORESHORE_SCREENSHOTS, each page is saved there."""

import json
import math
import os
import re
import signal
from pathlib import Path

import pytest
from nodes import WAIT_LIMIT, eventually, program
from playwright.sync_api import expect, sync_playwright
from web import Web

from foreshore import Put, login

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>"

expect.set_options(timeout=WAIT_LIMIT * 1000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program("chromium"), args=["--disable-gpu"]
        )


@pytest.fixture
def page(browser, site):
    """It fails the test on a script's error, a dialog, or a request to anything but a node."""
    page, faults = browser.new_page(viewport={"width": 1200, "height": 720}), []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda it: "Content Security Policy" in it.text and faults.append(it.text))
    page.on(
        "request",
        lambda it: it.url.startswith(tuple(n.url for n in site.nodes)) or faults.append(it),
    )
    yield page
    page.close()
    assert faults == []


def photograph(page, name):
    if folder := os.environ.get("FORESHORE_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def test_it_shows_nothing_without_a_token_that_is_still_good(site, web, page):
    page.goto(web.url)
    page.get_by_label("Token").fill("fsb1wrong")
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("alert")).to_contain_text("not a token")
    photograph(page, "sign-in")
    page.get_by_label("Token").fill(web.token)
    page.get_by_role("button", name="Sign in").click()
    expect(page.locator("[data-name=core]")).to_contain_text("leader")
    site.core.ok("member", "revoke", "boss")
    expect(page.get_by_label("Token")).to_be_visible()
    expect(page.locator("main")).to_be_empty()


def test_the_overview_has_the_tree_live_lag_and_charts(site, web, page):
    for name in ("west", "east"):
        site.node("core", name, "--join", site.admin.invite(name, "core"))
    relay = site.edge("europe")
    shops = [site.edge(name, "--upstream", relay.address) for name in ("paris", "lyon")]
    site.edge("warehouse")
    page.goto(f"{web.url}/#token={web.token}")
    assert "token" not in page.url
    expect(page.locator("[data-name=east]")).to_contain_text("voter")
    beneath_relay = page.locator("li:has(> [data-name=europe])")
    expect(beneath_relay.locator(".member strong")).to_have_text(["europe", "lyon", "paris"])
    expect(page.locator("[data-name=europe]")).to_contain_text("relay")

    def with_load(shown):
        for n in range(20):
            site.admin.put("stock", f"item-{n}", n)
            for _ in range(3):
                site.admin.get("stock", f"item-{n}")
        return shown.count()

    for legend in (r"text=/writes [1-9].*\/s/", r"text=/read p99 \d/"):
        eventually("the charts move", lambda: with_load(page.locator(legend)))  # noqa: B023
    shops[1].child.end()
    eventually("the lag shows", lambda: with_load(page.locator("[data-name=lyon].away")))
    expect(page.locator("[data-name=paris]")).not_to_have_class("member away")
    photograph(page, "overview")


def test_a_large_fleet_is_fetched_a_page_at_a_time_and_searched(site, web, page):
    site.edge("working")
    ticket = site.admin.invite("shop", "edge", read="*", uses=53)
    for number in range(53):
        login(ticket, site.folder / f"shop-{number}").close()
    lists = []
    page.on("request", lambda it: "/v1/members" in it.url and lists.append(it.url))
    page.goto(f"{web.url}/#token={web.token}")
    expect(page.locator(".figures div:has(dt:text-is('Unknown')) dd")).to_have_text("53")
    expect(page.locator(".member")).to_have_count(51)
    expect(page.locator("[data-name=working]")).to_have_count(0)

    page.get_by_role("link", name="Members").click()
    names = page.locator("tbody td:first-child")
    expect(names).to_have_count(50)
    photograph(page, "members")
    page.get_by_role("button", name="Next").click()
    expect(names).to_have_text(["shop-7", "shop-8", "shop-9", "working", "boss", "core"])
    expect(page.get_by_role("button", name="Next")).to_be_disabled()

    search = page.get_by_label("Name contains")
    search.click()
    page.keyboard.type("SHOP-5")
    expect(names).to_have_text(["shop-5", "shop-50", "shop-51", "shop-52", "shop-53"])
    site.core.ok("member", "revoke", "shop-50")
    expect(names).to_have_count(4)
    page.keyboard.type("2")
    expect(names).to_have_text(["shop-52"])
    expect(search).to_have_value("SHOP-52")

    search.fill(HOSTILE)
    expect(page.locator("main")).to_contain_text("No member matches")
    assert page.locator("main img, main script").count() == 0
    search.fill("")
    page.get_by_label("Only").select_option(label="Level")
    expect(names).to_have_text(["working"])
    assert lists and all("limit=50" in url for url in lists)


def test_a_frozen_node_does_not_stay_green(site, web, page):
    site.edge("shop")
    page.goto(f"{web.url}/#token={web.token}")
    expect(page.locator("[data-name=shop]")).to_contain_text("lag")
    site.core.child.process.send_signal(signal.SIGSTOP)
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    expect(page.locator(".member")).to_have_count(0)
    site.core.child.process.send_signal(signal.SIGCONT)
    expect(page.locator("[data-name=shop]")).to_be_visible()
    expect(page.get_by_role("alert")).to_be_hidden()


def test_an_edge_that_is_down_shows_after_the_core_restarts(site, web, page):
    shop = site.edge("shop")
    site.core.stop()
    shop.ok("put", "notes", "refused", "1")
    shop.stop()
    site.core.start()
    site.core.ok("member", "grant", "shop", "--read=*")
    shop.start()
    saved = site.core.folder / "last-seen.json"
    eventually("it has reported", lambda: saved.exists() and '"rejected":1' in saved.read_text())
    shop.stop()
    site.edge("silent").stop()
    site.core.stop()
    known = json.loads(saved.read_text())
    saved.write_text(json.dumps({"shop": known["shop"]}))
    site.core.start()

    metrics = Web(site.core.url, web.token).open("GET", "/metrics").read().decode()
    lags = dict(re.findall(r'edge_lag_seconds{edge="(\w+)"} (\S+)', metrics))
    assert math.isfinite(float(lags["shop"])) and float(lags["silent"]) == math.inf
    page.goto(f"{site.core.url}/#token={web.token}")
    page.get_by_role("link", name="Rejected writes").click()
    expect(page.locator("tbody td:nth-child(2)")).to_have_text(["1", "unknown"])


def test_the_browser_shows_stored_text_as_text_and_numbers_as_stored(site, web, page):
    exact = b'{"z": 1.10, "value": 12345678901234567890}'
    site.admin.write([Put("stock", HOSTILE, HOSTILE, key=HOSTILE), Put("stock", "=exact", exact)])
    site.admin.write(Put("stock", f"n{n:02}", {"n": n}) for n in range(60))
    page.goto(f"{web.url}/#token={web.token}")
    page.get_by_role("link", name="Data").click()
    page.get_by_label("Namespace").select_option("stock")
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(50)
    assert rows.first.locator("td").all_inner_texts()[:3] == [HOSTILE, HOSTILE, f'"{HOSTILE}"']
    assert rows.nth(1).locator("td").nth(2).inner_text() == exact.decode()
    assert page.locator("main img, main script").count() == 0
    photograph(page, "data")
    page.get_by_role("button", name="More").click()
    expect(rows).to_have_count(62)
    page.get_by_label("Filter").fill("n >= 58")
    page.get_by_role("button", name="Show").click()
    expect(rows).to_have_count(2)
    page.get_by_label("Filter").fill("N >= 58")
    page.get_by_role("button", name="Show").click()
    expect(page.locator("main .bad")).to_contain_text("the nearest is `n`")
    page.get_by_label("Filter").fill(HOSTILE)
    page.get_by_role("button", name="Show").click()
    expect(page.locator("main .bad")).to_contain_text("<img")


def test_plugins_and_rejected_writes(site, web, page):
    site.deploy_counter()
    edge = site.edge("shop")
    edge.stop()
    site.core.ok("member", "grant", "shop", "--read=*", "--call=*")
    site.core.stop()
    edge.start()
    edge.ok("put", "notes", HOSTILE, "1")
    site.core.start()
    assert edge.run("sync").returncode == 1
    page.goto(f"{site.core.url}/#token={web.token}")
    page.get_by_role("link", name="Plugins").click()
    expect(page.locator("tbody td").first).to_have_text("counter")
    photograph(page, "plugins")
    page.get_by_role("link", name="Rejected writes").click()
    expect(page.locator("tbody tr")).to_contain_text("shop")

    page.goto(f"{edge.url}/#token={web.token}")
    page.get_by_role("link", name="Rejected writes").click()
    expect(page.locator("tbody tr")).to_contain_text(f"put notes {HOSTILE} 1")
    expect(page.locator("tbody tr")).to_contain_text("the grant does not allow")
    photograph(page, "rejected")
