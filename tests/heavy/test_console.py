"""The console in headless Chromium. KVEXPORT_SCREENSHOT=docs/guides/console.png also renews the picture in the docs."""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest
from werkzeug.exceptions import NotFound
from werkzeug.middleware.http_proxy import ProxyMiddleware

import kvexport
from tests.support import web
from tests.support.redis import RedisServer, wait_until
from tests.support.server import Server
from tests.support.tables import write_table

pytestmark = pytest.mark.heavy

KERAS = Path(__file__).parents[1] / "checkpoints/raw_ids/keras-2.13-nested/model.keras"
LONG_ID = 2**53 + 1
MARKUP = "<b>x</b>"
AWKWARD_KEYS = ["it's $(id) `x` \\ !", "<img src=x>", " a, b "]
PLAIN_HOST = "console.test"  # Unlike 127.0.0.1, it gets no clipboard over HTTP.
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
FLAGS += " --disable-component-update --disable-dev-shm-usage --no-proxy-server --window-size=1280,1200"


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))))
    for flag in (
        *FLAGS.split(),
        f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ):
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # With the driver's path given, Selenium neither downloads one nor reports usage.
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    random = np.random.default_rng(0)
    with kvexport.open_store(tmp_path_factory.mktemp("console") / "store") as store:
        for number, options in enumerate([{}, {}, {}, {"stage": True, "label": "canary"}], 1):
            users = [7, 42, LONG_ID, *range(100, 97 + 5000 * (number + 3))]
            scales = random.lognormal(-2.9 + 0.22 * number, 0.2 + 0.03 * number, (len(users), 1))
            with store.writer("ranker", step=20_000 * number, dtype="item=int8", **options) as writer:
                writer.add_rows("user", users, np.float32(scales * random.normal(size=(len(users), 64))))
                writer.add("item", random.random((8000, 64), np.float32), table=True)
                writer.add_rows("country", ["de", "jp"], random.random((2, 8), np.float32))
                writer.add("head/bias", np.zeros(64, np.float32))
        with store.writer("search", allow_nan=True) as writer:
            writer.add_rows(MARKUP, AWKWARD_KEYS, np.float32([[1, -2], [0, 0], [np.nan, 4]]))
            writer.add_rows("__proto__", [2**64 - 1], [[LONG_ID]])
        spoilt = [[np.nan, np.inf, -np.inf], [0, 0, 0], [1, 1, 1], [np.inf, 0, 0]]
        for rows in [[1, 2, 3], [3, 4, 0], [1, 1, 1]], spoilt:
            with store.writer("spoilt") as writer:
                writer.add("a_sound_table_with_a_long_name", np.ones((2, 16), np.float32), table=True)
                writer.add_rows("user", range(1, len(rows) + 1), np.float32(rows))
        yield store


@pytest.fixture(scope="module")
def server(store):
    with Server(store.location, "--allowed-hosts", PLAIN_HOST) as server:
        yield server


class Page:
    def __init__(self, browser):
        self.browser = browser

    def open(self, url):
        self.browser.get("about:blank")
        self.browser.get_log("browser")
        self.browser.get(url)

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        return self.browser.execute_script(f"{script}.map(e => e.textContent)", selector)

    def wait_for(self, selector, text):
        from selenium.webdriver.support.wait import WebDriverWait

        def shown(_):
            return any(text in found for found in self.texts(selector))

        WebDriverWait(self.browser, 30, 0.05).until(shown, f"{selector} does not show {text!r}")

    def click(self, selector, text):
        self.wait_for(selector, text)
        next(element for element in self.all(selector) if text in element.text).click()

    def choose_table(self, name):
        self.click("#tables button", name)
        self.wait_for("#lookup-title", name)

    def look_up(self, text, expected):
        self.all("#keys")[0].clear()
        self.all("#keys")[0].send_keys(text)
        self.click("#lookup button", "Look up")
        self.wait_for("#rows", expected)

    def select(self, selector, version):
        self.all(f"{selector} option[value='{version}']")[0].click()

    def focused(self):
        return self.browser.switch_to.active_element.text

    def run_curl(self, **variables):
        return json.loads(subprocess.check_output(self.texts("#curl")[0], shell=True, env=os.environ | variables))


@pytest.fixture
def page(browser):
    return Page(browser)


def test_versions_tables_and_a_lookup(page, server, store):
    page.open(server.url)
    page.choose_table("user")
    assert page.texts("#versions td:first-child") == ["v4canary", "v3live", "v2", "v1"]
    assert page.texts("#tables [aria-current=true] td") == ["user", "int64 keys", "float32", "30,000", "64", "7.92 MB"]
    for row, version in enumerate([4, 3, 2, 1], 1):
        bars = page.texts(f"#versions tr:nth-child({row}) rect")
        counts = [int(bar.split()[-2].replace(",", "")) for bar in bars]
        assert counts == [rows for _, _, rows in store.snapshot("ranker", version).tables["user"].norms]

    page.look_up(f"7, 42, {LONG_ID}, {LONG_ID - 1}", "not found")
    assert page.texts("#rows code") == ["7", "42", str(LONG_ID), str(LONG_ID - 1)]
    assert page.texts(".row:has(> .note) code") == [str(LONG_ID - 1)]
    expected = store.snapshot("ranker").lookup("user", [7, 42, LONG_ID]).vectors
    assert np.array_equal(np.float32([bar.split()[1] for bar in page.texts(".vector rect")]), expected.ravel())
    assert np.array_equal(np.float32(page.run_curl()["tables"]["user"]["vectors"][:3]), expected)
    assert page.browser.get_log("browser") == []  # No script error, and nothing that the policy refused.
    if path := os.environ.get("KVEXPORT_SCREENSHOT"):
        page.all("body")[0].screenshot(path)

    page.click("#versions button", "v4")
    page.wait_for("#lookup-title", "user, v4")
    page.wait_for("#rows", "norm")  # The same keys, in the other version.
    assert page.run_curl()["version"] == 4
    page.look_up("1.5", "'1.5' is not an integer")


def test_a_keys_nearest_neighbours(page, server, store):
    def nearest(key):
        tables = {"user": [key], "best": {"table": "user", "top": 10, "cosine": "user", "exclude": [key]}}
        return list(map(str, store.snapshot("ranker").lookup_many(tables)["best"].keys))

    page.open(f"{server.url}/#ranker?table=user&keys={LONG_ID},1")
    page.click("#rows button", "Nearest")
    page.wait_for(".neighbours", "cosine 0.")
    assert page.texts(".near") == ["Nearest"]  # The other key is not found.
    keys = nearest(LONG_ID)
    assert page.texts(".neighbours button") == keys
    page.click(".neighbours button", keys[0])
    wait_until(lambda: page.texts(".neighbours button") == nearest(int(keys[0])), "the neighbour's neighbours")

    page.open(f"{server.url}/#search?{urlencode({'table': MARKUP, 'keys': AWKWARD_KEYS[0], 'near': AWKWARD_KEYS[0]})}")
    page.wait_for(".neighbours", "cosine NaN")
    assert page.texts(".neighbours button") == AWKWARD_KEYS[1:]
    assert not page.all("main img") and page.browser.get_log("browser") == []


def test_names_and_keys_stay_text(page, server):
    page.open(server.url)
    page.click("#models a", "search")
    page.choose_table(MARKUP)
    assert page.texts("#versions .norms > span") == ["1 row of zeros", "1 row with NaN"]
    page.look_up("\n".join(AWKWARD_KEYS), "norm NaN")
    assert page.texts("#rows code") == AWKWARD_KEYS
    assert not page.all("main b, main img")
    assert page.run_curl()["tables"][MARKUP]["vectors"] == [[1, -2], [0, 0], [None, 4]]

    page.choose_table("__proto__")
    page.look_up(str(2**64 - 1), str(LONG_ID))
    assert page.browser.get_log("browser") == []


def test_tables_with_key_maps(page, lmdb_url):
    with kvexport.open_store(lmdb_url) as store:
        store.export(KERAS, model="keras")
        snapshot = store.snapshot("keras")
        with store.writer("shop") as writer:
            writer.add("item", np.float32([[3, 4], [6, 8]]), table=True)
            writer.add_keys("item", ["sku 1", "sku 2"])
            writer.add("uncounted", np.float32([[1, 2]]), table=False)
            writer.add_keys("uncounted", ["a"])
        with store.writer("overflown") as writer:
            writer.add("item", np.full((2, 2), np.inf, np.float32))
            writer.add_keys("item", ["a"], [0])
    with Server(lmdb_url) as server:
        page.open(f"{server.url}/#shop")
        page.choose_table("item")
        assert page.texts("#tables [aria-current=true] td")[:2] == ["item", "string ids, by key map "]
        assert page.texts("#tables .badge") == []
        page.look_up("sku 2\n0", "not found")
        assert page.texts("#rows .note") == ["norm 10", "not found"]

        page.click("#models a", "overflown")
        page.wait_for("#tables .badge", "2 rows with infinity")

        page.click("#models a", "keras")
        page.wait_for("#name", "keras")
        hashed = next(table for table in snapshot.tables.values() if table.keyed_by == "hash")
        page.wait_for("#tables td", f"{hashed.key_type} ids, hashed from {hashed.ids_from}; rows of {hashed.matrix}")
        assert page.texts("#tables .badge") == []
        next(button for button in page.all("#tables button") if button.text == hashed.name).click()
        page.wait_for("#lookup-title", f"in {hashed.name},")
        page.look_up("12", "norm")
        vectors = page.run_curl()["tables"][hashed.name]["vectors"]
        assert np.array_equal(np.float32(vectors), snapshot.lookup(hashed.name, ["12"]).vectors)
        assert page.browser.get_log("browser") == []


def test_api_keys(page, store):
    with Server(store.location, env={"KVEXPORT_API_KEYS": "sésame"}) as server:
        page.open(server.url)
        for key, selector, text in (("wrong", "#problem", "did not accept"), ("sésame", "#name", "ranker")):
            page.wait_for("#sign-in", "API key")
            page.all("#api-key")[0].send_keys(f"{key}\n")
            page.wait_for(selector, text)
        page.browser.refresh()
        page.choose_table("user")
        page.look_up("7", "norm")
        assert server.http.get("/console/models").status_code == 401
        assert "sésame" not in page.browser.page_source
        assert page.run_curl(API_KEY="sésame")["tables"]["user"]["found"] == [True]
        page.browser.execute_script("sessionStorage.setItem('kvexport.apiKey', 'withdrawn')")
        page.click("#lookup button", "Look up")
        page.wait_for("#sign-in", "API key")


def test_from_an_empty_store_to_many_versions(page, lmdb_url):
    with Server(lmdb_url) as server, kvexport.open_store(lmdb_url) as store:
        page.open(server.url)
        page.wait_for("#empty", "kvexport export SOURCE --store")
        for _ in range(10):
            write_table(store, [1], [[1.0]], stage=True)
        page.click("#refresh", "Refresh")
        page.wait_for("#summary", "10 versions; none is live")
        page.click("#more", "Show older (2)")
        page.wait_for("#versions tr:nth-child(10)", "v1")
        assert page.focused() == "v1"


def test_the_address_holds_the_view(page, server):
    page.open(server.url)
    page.click("#versions button", "v2")
    page.wait_for("#tables-title", "in v2")
    page.choose_table("item")
    page.look_up("7", "norm")
    link = page.browser.current_url
    assert link == f"{server.url}/#ranker?version=2&table=item&keys=7"
    page.browser.back()
    page.browser.back()
    page.wait_for("#lookup-title", "user, v2")
    page.browser.back()
    page.wait_for("#lookup-title", "user, v3")

    page.open(link)
    page.wait_for("#rows", "norm")
    assert page.texts("#lookup-title") == ["Look up in item, v2"]
    assert page.all("#keys")[0].get_property("value") == "7"
    page.open(f"{server.url}/#ranker?version=canary")
    page.wait_for("#tables-title", "in v4")


@pytest.mark.parametrize(
    ("view", "message"),
    [
        ("rankr", 'no model "rankr"'),
        ("ranker?version=9", 'no version "9"'),
        ("ranker?table=usr", 'no table "usr"'),
    ],
)
def test_a_link_to_what_is_not_there_says_so(page, server, view, message):
    page.open(f"{server.url}/#{view}")
    page.wait_for("#problem", message)
    assert page.texts("#lookup, tr[aria-current=true] [id^=table]") == []
    page.click("#models a", "search")
    page.wait_for("#lookup-title", "v1")
    assert page.texts("#problem") == []


def test_the_page_recovers_from_an_outage(page, store):
    with Server(store.location) as server:
        page.open(server.url)
        page.wait_for("#lookup-title", "v3")
    page.click("#refresh", "Refresh")
    page.wait_for("#problem", "cannot be reached")
    assert page.texts("#refresh") == ["Refresh"]
    assert page.texts(".stale #tables-title") == ["3 tables in v3"]
    page.click("#versions button", "v2")
    with Server(store.location, "--port", server.port):
        page.wait_for("#lookup-title", "v2")
        assert page.texts("#problem, .stale") == []


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def test_waiting_and_time_outs(page, server):
    page.open(f"{server.url}/#ranker?table=user&keys=7")
    page.wait_for("#rows", "norm")
    with frozen(server):
        page.look_up("42", "Looking up")
        assert page.texts("#rows code") == []
        page.click("#versions button", "v2")
        page.wait_for("#status", "Waiting")
        page.click("#lookup button", "Look up")
    page.wait_for("#lookup-title", "user, v2")

    with frozen(server):
        page.click("#models a", "search")
        page.wait_for("#name", "search")
        assert page.texts("#lookup") == []  # The model that was left cannot be asked any more.
    page.wait_for("#tables", MARKUP)

    with frozen(server):
        page.browser.execute_script("const real = AbortSignal.timeout; AbortSignal.timeout = () => real(50)")
        page.click("#refresh", "Refresh")
        page.wait_for("#problem", "did not answer in 15 seconds")


def test_a_version_that_was_held_back_beside_the_live_one(page, server):
    page.open(f"{server.url}/#spoilt?version=2&table=user")
    page.wait_for("#versions .reason", "Held back: 'user' has NaN in 1 of its 4 rows")
    flaws = ["1 row with NaN", "1 row with infinity"]
    assert page.texts("#versions .norms .badge") == flaws
    assert page.texts("#tables .badge") == page.texts("#tables [aria-current=true] .badge")
    assert page.texts("#tables .badge") == ["held this version back", *flaws]

    page.look_up("1 2 3 4 5", "not found")
    page.select("#compare", 1)
    page.wait_for("#rows strong", "v1")
    assert page.texts("#rows strong") == ["v2", "v1"]
    assert page.texts("#rows code + .note") == [
        *("distance NaN", "distance 5", "the same", "in one version only", "in neither version")
    ]
    for summary in page.all("#rows summary")[:2]:
        summary.click()
    assert page.texts("#rows pre") == ["NaN, Infinity, -Infinity", "1, 2, 3"]

    page.open(f"{server.url}/#spoilt?table=user&keys=2&compare=9")
    page.wait_for("#rows .problem", "v9")
    assert page.texts("#rows summary .note") == ["norm 5"]


def test_the_moves_of_labels(page, server):
    page.open(f"{server.url}/#spoilt")
    page.wait_for("#events summary", "Label moves")
    page.all("#events summary")[0].click()
    (move,) = page.texts("#moves li")
    assert "export moved live from nothing to v1 (" in move


def test_damage_hides_nothing_else(page, tmp_path):
    with kvexport.open_store(tmp_path / "store") as store:
        write_table(store, [1], [[1.0]], model="broken")
        catalogs = [path for path in tmp_path.rglob("*catalog*") if path.is_file()]
        write_table(store, [1], [[1.0]], model="sound")
        manifests = [path for path in tmp_path.rglob("*manifest*") if "sound" in path.parts]
        write_table(store, [1], [[2.0]], model="sound")
    for path in (*catalogs, *manifests):
        path.write_bytes(b"damaged")
    with Server(tmp_path / "store") as server:
        page.open(server.url)
        page.wait_for("#problem", "This model cannot be read")
        assert page.texts("#models a") == ["brokenunreadable", "soundv2"]
        page.click("#models a", "sound")
        page.wait_for("#tables-title", "1 table in v2")
        page.click("#versions button", "v1")
        page.wait_for("#problem", "Version 1 cannot be read")
        assert page.texts("#contents, #lookup") == []


def test_runs_of_deltas_are_folded(page, lmdb_url):
    with kvexport.open_store(lmdb_url) as store:
        write_table(store, [1], [[1.0]])
        for number in range(2, 31):
            write_table(store, [1], [[float(number)]], base="live", step=number, label="good" if number == 5 else None)
    with Server(lmdb_url) as server:
        page.open(f"{server.url}/#m?version=10")
        page.wait_for("#versions .fold", "steps 11 to 29")
        older = ["v10", "4 deltas, v6 to v9", "v5", "3 deltas, v2 to v4", "v1"]
        assert page.texts("#versions button") == ["v30", "19 deltas, v11 to v29", *older]
        page.click("#versions button", "19 deltas")
        page.wait_for("#versions .fold", "11 deltas, v11 to v21")
        assert page.focused() == "v29"
        page.select("#version", 15)
        page.wait_for("#versions [aria-current=true]", "v15")


def test_a_stream_and_its_pause(page, lmdb_url):
    with kvexport.open_store(lmdb_url) as store:
        write_table(store, [1], [[1.0]], run="run7", step=1)
        with store.stream("m", run="run7", interval=3600) as stream:
            for step in range(2, 11):
                stream.add_rows("t", [1, step], [[float(step)], [1.0]], step=step)
                stream.flush()
        store.rollback("m", to_step=9)
    with Server(lmdb_url) as server:
        page.open(f"{server.url}/#m?keys=1&compare=1")
        page.wait_for("#rows", "distance 8")
        assert page.texts("#versions button") == ["v10", "v9", "7 deltas, v2 to v8", "v1"]
        assert page.texts(".fold .note")[:2] == ["run run7", "steps 2 to 8"]
        assert page.texts("#versions [aria-current=true] td")[0] == "v9livestreamed over v8run run7"
        assert page.texts("#tables .badge") == []
        page.wait_for("#paused", '"run7" is paused')


def test_a_versions_state_is_that_of_the_command(page, lmdb_url):
    run = "r" * 100
    with kvexport.open_store(lmdb_url) as store:
        write_table(store, [1], [[1.0]], run=run, step=1)
        with store.stream("m", run=run, interval=3600) as stream:
            for step in range(2, 6):
                stream.add_rows("t", [1], [[float(step)]], step=step)
                stream.flush()
            write_table(store, [1], [[4.0]], run=run, step=4)  # It is behind the stream, and is caught up.
            assert store.history("m").versions[5].held_back and not store.history("m").held
            with Server(lmdb_url) as server:
                page.open(f"{server.url}/#m")
                page.wait_for("#summary", "version 7 is live, stored")
                assert page.texts("#versions .warning, #versions .reason") == []
                script = "return arguments[0].filter(box => box.scrollWidth > box.clientWidth)"
                assert page.browser.execute_script(script, page.all("html, .card")) == []

                for step in range(6, 10):
                    stream.add_rows("t", [step], [[np.nan]], step=step)
                    with suppress(kvexport.CheckpointError):
                        stream.flush()
                page.click("#refresh", "Refresh")
                page.wait_for("#versions .fold + .reason", "NaN")


def test_a_full_export_stored_as_a_delta_stays_out_of_the_fold(page, lmdb_url, tmp_path):
    with kvexport.open_store(lmdb_url) as store:
        for number in range(6):
            np.savez(tmp_path / "m.npz", t=np.float32([[number], *[[1]] * 99]))
            store.export(tmp_path / "m.npz", delta=number > 0)
    with Server(lmdb_url) as server:
        page.open(server.url)
        page.wait_for("#versions td", "v3full, stored as a delta over v2")
        assert page.texts(".fold") == []


def test_a_lookup_follows_live_and_keeps_its_table(page, lmdb_url):
    def publish(value):
        with store.writer("m", keep=2) as writer:
            writer.add_rows("t", [1], np.float16([[value, 0.1, -0.0]]))

    with kvexport.open_store(lmdb_url) as store, Server(lmdb_url) as server:
        publish(1)
        page.open(f"{server.url}/#m?compare=live")
        page.look_up("1", "the same")
        assert page.browser.current_url == f"{server.url}/#m?table=t&compare=live&keys=1"
        assert page.all("#compare")[0].get_property("value") == "live"
        for value in (2, 3, 4):
            publish(value)
        wait_until(lambda: "Version 4 of m is live" in server.log, "the swap")
        page.look_up("1", "v4")
        page.wait_for("#summary", "version 4 is live")
        page.click("#tables button", "t")
        page.wait_for("#rows", "norm")
        assert page.all("#rows pre")[0].get_property("textContent") == "4, 0.1, -0.0"


def test_redis_goes_down_under_an_open_page(page):
    with RedisServer("--appendfsync", "always", persistent=True) as redis:
        with kvexport.open_store(redis.url) as store:
            write_table(store, [1, 2], [[3.0], [4.0]])
        with Server(redis.url, "--store-timeout", 0.5) as server:
            page.open(server.url)
            page.look_up("1", "norm 3")
            with redis.killed():
                page.look_up("2", "live:")
                page.wait_for("#problem", "Trying again")
                assert page.texts("#versions .reason") == []
            page.wait_for("#rows", "norm 4")
            assert page.texts("#problem, .stale") == []


def test_a_connection_lost_during_a_refresh_is_tried_again(page, server):
    page.open(server.url)
    page.wait_for("#lookup-title", "v3")
    lose = "window.real = fetch; fetch = (path, how) => path.includes('versions/') ? Promise.reject() : real(path, how)"
    page.browser.execute_script(lose)
    page.click("#refresh", "Refresh")
    page.wait_for("#problem", "cannot be reached")
    assert page.texts("#versions .reason") == []
    page.browser.execute_script("fetch = real")
    wait_until(lambda: not page.texts("#problem"), "the page to recover")


@pytest.mark.parametrize("host", ["127.0.0.1", PLAIN_HOST])
def test_copying(page, server, host):
    from selenium.webdriver import Keys

    page.open(f"http://{host}:{server.port}/#ranker?table=user&keys=7")
    assert page.browser.execute_script("return isSecureContext") == (host != PLAIN_HOST)
    page.click("#copy", "Copy")
    page.wait_for("#copied", "Copied")
    box = page.all("#keys")[0]
    box.clear()
    box.send_keys(Keys.CONTROL, "v")
    assert box.get_property("value").strip() == page.texts("#curl")[0]

    page.browser.execute_script("document.execCommand = () => false; delete Navigator.prototype.clipboard")
    page.click("#copy", "Copy")
    page.wait_for("#copied", "Not copied")


def test_the_keyboard_keeps_its_place_and_times_have_a_zone(page, server):
    page.open(server.url)
    page.wait_for("#lookup-title", "v3")
    assert all(re.search(r":\d\d [A-Z]{3}", text) for text in page.texts(".when"))
    for name, title in ("version-2", "v2"), ("table-user", "user"), ("model-search", "v1"):
        page.all(f"#{name}")[0].send_keys("\n")
        page.wait_for("#lookup-title", title)
        assert page.browser.switch_to.active_element.get_property("id") == name


def test_nothing_is_clipped_on_a_phone(page, server):
    phone = {"width": 375, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        page.open(f"{server.url}/#spoilt?version=2&table=user&keys=1,2&compare=1")
        page.wait_for("#rows", "norm")
        script = "return arguments[0].filter(box => box.scrollWidth > box.clientWidth)"
        assert page.browser.execute_script(script, page.all("html, .card, .scroll")) == []
        assert len({button.size["height"] for button in page.all("#tables button")}) == 1  # No name wraps.
    finally:
        page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_both_pages_work_offline_under_a_prefix(page, server):
    targets = {"/kv/": {"target": f"{server.url}/", "remove_prefix": True}}
    with web.Server(ProxyMiddleware(NotFound(), targets)) as proxy:
        page.open(f"http://{proxy.address}/kv/#ranker?table=user&keys=7")
        page.wait_for("#rows", "norm")
        assert page.run_curl()["tables"]["user"]["found"] == [True]
        page.click("aside > a", "API reference")
        page.click(".opblock-summary-control", "List Models")
        page.click("button", "Try it out")
        page.click("button", "Execute")
        page.wait_for(".live-responses-table", "ranker")
        assert page.texts(".request-url pre") == [f"http://{proxy.address}/kv/v1/models"]
        assert page.browser.get_log("browser") == []


def test_the_policy_allows_nothing_from_elsewhere(server):
    policy = server.http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert {source for rule in policy.split(";") for source in rule.split()[1:]} == {"'none'", "'self'", "'script'"}
    assert server.http.get("/static/..%2Fconsole.py").status_code == 404
