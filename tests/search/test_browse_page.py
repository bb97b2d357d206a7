"""The page of `evit browse`, in headless Chromium."""

import base64
import io
import re
import threading

import pytest
from anyio import to_thread
from fastapi.responses import JSONResponse
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import WebDriverWait

from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.cipher.keys import OwnerKey
from evit_jax.client.browse.listen import create_app
from evit_jax.client.push import push
from evit_jax.client.sealed.index import open_sealed
from evit_jax.client.sealed.update import update_sealed_index
from evit_jax.client.search import KeylessIndex, open_index

MARKUP = "<img src=x onerror=document.title='x'>&amp;" + "long" * 30 + ".jpg"
DESKTOP, PHONE = (1280, 800), (320, 640)

_HAND_OVER = """
const [type, name, data] = arguments, files = new DataTransfer();
files.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name));
const options = { bubbles: true, cancelable: true, dataTransfer: files, clipboardData: files };
return !document.body.dispatchEvent(new (type === "drop" ? DragEvent : ClipboardEvent)(type, options));
"""
_CUT_OFF = """
const right = (node) => node.getBoundingClientRect().right;
return [...document.querySelectorAll("button:not(.frame), .name, h2")].filter((node) =>
  node.scrollWidth > node.clientWidth + 1 || node.scrollHeight > node.clientHeight + 1
  || right(node) > right(node.closest(".card") ?? document.body)).map((node) => node.outerHTML);
"""


class Page:
    """What a user does. Each action waits until the page is at rest."""

    def __init__(self, browser, link, size):
        self.browser, self.link, self.size = browser, link, size
        self.resize(size)
        browser.get(link)
        self.wait(lambda: self.text("#about"))

    def resize(self, size):
        metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": size == PHONE}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def wait(self, condition=lambda: True):
        busy = "[aria-busy], .frame:empty"
        WebDriverWait(self.browser, 60, 0.02).until(lambda _: condition() and not self.all(busy))

    def one(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def all(self, selector, field="textContent"):
        script = "return [...document.querySelectorAll(arguments[0])].map((node) => node[arguments[1]])"
        return self.browser.execute_script(script, selector, field)

    def text(self, selector):
        return self.one(selector).text

    def press(self, selector, keys=Keys.ENTER):
        self.one(selector).send_keys(keys)
        self.wait()

    def type(self, keys):
        ActionChains(self.browser).send_keys(keys).perform()
        self.wait()

    def click(self, selector):
        self.one(selector).click()
        self.wait()

    def large(self):
        """The path and width of the picture in the large view, if that is open."""
        return self.all("#viewer[open] #path") + self.all("#viewer[open] #large", "naturalWidth")

    def hand_over(self, event, name, data):
        """The page must claim the file, or the browser would leave it to show that."""
        assert self.browser.execute_script(_HAND_OVER, event, name, base64.b64encode(data).decode())
        self.wait()

    def check(self):
        """Nothing is out of reach, comes from elsewhere, or was stopped by the page's own policy."""
        for size, columns in ((DESKTOP, 5), (PHONE, 2)):
            self.resize(size)
            assert self.all("html", "scrollWidth")[0] <= size[0]
            assert len(set(self.all(".card", "offsetLeft"))) == min(columns, len(self.all(".card")))
            assert self.browser.execute_script(_CUT_OFF) == []
        self.resize(self.size)
        loaded = self.browser.execute_script("return performance.getEntriesByType('resource')")
        assert {entry["name"].startswith(self.link) for entry in loaded} == {True}
        assert [line for line in self.browser.get_log("browser") if line["source"] != "network"] == []
        assert (self.browser.title, self.browser.current_url) == ("evit browse", self.link)
        assert not self.all("[onerror]")


@pytest.mark.thorough
@pytest.mark.parametrize("size", [DESKTOP, pytest.param(PHONE, marks=pytest.mark.slow)])
def test_a_sealed_index_by_keyboard(size, browser, host, vault, make_photo, tmp_path):
    for number in range(30):
        vault.put(f"many/{number:02}.jpg", make_photo(5, number, (48, 32)), year=2018)
    vault.put(MARKUP, make_photo(6), year=2024)
    update_sealed_index(vault.cipher, vault.index, vault.key)
    saved = tmp_path / "saved"
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(saved)})

    with open_sealed(vault.index, vault.key) as index:
        app, path = create_app(index, vault.key)
        page = Page(browser, host(app) + path, size)
        assert (page.text("#title"), page.text("#status")) == ("Newest", "37 photos")
        assert (page.all(".name")[0], len(page.all(".name"))) == (MARKUP, 30)
        assert page.all(".frame img", "naturalWidth")[0] == 240
        page.press("#more")
        assert (len(page.all(".frame img")), page.one("#more").is_displayed()) == (37, False)
        assert browser.switch_to.active_element == page.one(".card:nth-child(31)")
        page.check()

        page.press("#words", "a <b>dog</b>\n")
        assert (page.text("#title"), len(page.all(".name"))) == ("“a <b>dog</b>”", 30)
        page.press("[name=path]", "old\n")
        assert sorted(page.all(".name")) == ["Café.jpg", "taken.jpg"]
        page.press("[aria-label='More like this: Café.jpg']")
        assert (page.text("#title"), page.all("#words", "value")) == ("Like Café.jpg", [""])
        assert page.all(".name") == ["Café.jpg", "taken.jpg"]
        page.press(".download")
        page.wait((saved / "Café.jpg").exists)
        assert (saved / "Café.jpg").read_bytes() == (vault.photos / "old/Café.jpg").read_bytes()

        page.press("[name=until]", "2019\n")
        assert (page.text("#title"), page.all(".name")) == ("Like Café.jpg", ["taken.jpg"])
        page.press("[name=since]", "June\n")
        assert ("is not a date" in page.text("#error"), page.all(".name")) == (True, ["taken.jpg"])
        assert "earlier results" in page.text("#status")
        browser.execute_script("history.go(-2)")
        page.wait(lambda: page.all("#words", "value") == ["a <b>dog</b>"])
        assert (page.all("#filters input", "value"), page.text("#error")) == (["", "", "old"], "")
        assert isinstance(browser.execute_script("return history.state"), float)

        page.press("#clear")
        page.hand_over("drop", MARKUP, (vault.photos / MARKUP).read_bytes())
        assert (page.text("#title"), page.all(".name")[0]) == (f"Like {MARKUP}", MARKUP)
        page.check()


def test_a_keyless_index_and_what_goes_wrong(browser, host, full_index, archive, make_photo):
    make_photo(0).save(photo := io.BytesIO(), "JPEG")
    full_index.put("<b>locked.jpg", [encrypt_bytes(photo.getvalue(), OwnerKey.generate(), scheme="shuffled")])
    (app, path), down = create_app(KeylessIndex(full_index, archive.key), archive.key), []
    answer = threading.Event()

    async def failing(scope, receive, send):
        if scope.get("method") == "POST":
            await to_thread.run_sync(answer.wait, 60)
        is_down = down and scope.get("path", "").endswith("/card")
        await (JSONResponse({"detail": "no answer"}, 502) if is_down else app)(scope, receive, send)

    page = Page(browser, host(failing) + path, PHONE)
    assert (page.one("#words").is_enabled(), page.one("#filters").is_displayed()) == (False, False)
    assert ("keyless" in page.text("#reason"), page.one("#invitation").is_displayed()) == (True, True)

    page.one("#file").send_keys(str(archive.photos / "kind1/photo2.jpg"))
    assert page.text("#status").startswith("Searching")
    answer.set()
    page.wait(lambda: page.all(".card"))
    assert re.fullmatch(r"\d{4}-\d\d-\d\d", page.text(".detail"))
    page.click(".frame")
    assert (page.large(), "similarity" in page.text("#facts")) == (["kind1/photo2.jpg", 240], True)
    page.click("#close")
    assert (page.all(".folder")[0], page.all(".name")[0]) == ("kind1", "photo2.jpg")
    assert (page.all(".failed .name"), len(page.all(".frame img"))) == (["<b>locked.jpg"], 24)
    assert page.text(".failed .frame").startswith("wrong key")
    page.press(".failed .download")
    assert page.text("#error").startswith("<b>locked.jpg: wrong key")
    page.hand_over("drop", "notes.txt", b"words")
    assert page.text("#error").startswith("notes.txt: not an image")
    page.check()

    down.append(True)
    page.hand_over("paste", "image.png", (archive.photos / "kind2/photo3.jpg").read_bytes())
    assert (page.text("#error"), page.all(".card")) == ("no answer", [])
    down.clear()
    page.press("#more")
    assert (page.text("#error"), page.all(".name")[0]) == ("", "photo3.jpg")

    browser.set_network_conditions(offline=True, latency=0, throughput=0)
    page.press(".like")
    assert page.text("#error").startswith("evit browse does not answer")


@pytest.mark.thorough
def test_a_result_opens_large_and_closes_where_it_was(browser, host, vault, make_photo, tmp_path):
    folder = "2023 Trips/North of the long and winding river"
    vault.put(f"{folder}/big.jpg", make_photo(7, size=(420, 280)).resize((4200, 2800)), year=2023)
    vault.put("2021/old/d.jpg", make_photo(8), year=2000)
    update_sealed_index(vault.cipher, vault.index, vault.key)
    saved = tmp_path / "saved"
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(saved)})

    with open_sealed(vault.index, vault.key) as index:
        app, path = create_app(index, vault.key)
        page = Page(browser, host(app) + path, DESKTOP)
        page.check()
        ActionChains(browser).double_click(first := page.one(".frame")).perform()
        page.wait()
        assert (page.large(), page.text("#facts")[:10]) == ([f"{folder}/big.jpg", 2048], "2023-06-30")
        page.check()
        page.type(Keys.LEFT + Keys.RIGHT * 2)
        assert page.large() == ["2021/[x]/c.jpg", 240]
        page.click("#previous")
        assert page.large() == ["2021-copies/a.jpg", 240]
        for close in (lambda: page.type(Keys.ESCAPE), browser.back, lambda: page.click("#close")):
            close()
            page.wait(lambda: not page.large() and browser.execute_script("return history.state > 0"))
            assert browser.switch_to.active_element == first
            page.type(Keys.ENTER)
            assert page.large()[0] == f"{folder}/big.jpg"
        page.hand_over("paste", "a.jpg", (vault.photos / "2021/b.jpg").read_bytes())
        assert (page.large(), page.all(".name")[0]) == ([], "b.jpg")
        browser.back()
        page.wait(lambda: page.text("#title") == "Newest")

        page.press("[name=path]", "north\n")
        assert (page.all(".name"), page.all(".folder")) == (["big.jpg"], [folder])
        ActionChains(browser).click(page.one(".download")).pause(0.4).click().perform()
        page.wait((saved / "big.jpg").exists)
        page.press("#clear")
        page.click(".card:nth-child(6) .folder")
        assert page.all(".folder") == ["old", "old"]
        assert [file.name for file in saved.iterdir()] == ["big.jpg"]

    for stale in (page.link[:-2] + "/", page.link + "no/such"):
        browser.get(stale)
        assert (bool(page.text("h1")), "evit browse printed" in page.text("p")) == (True, True)


@pytest.mark.thorough
def test_a_remote_index_through_an_outage(browser, host, serve, vault, index, new_machine):
    """The server is a process that is killed, and then started again on its port."""
    server, url = serve(index.path)
    push(vault.cipher, url, index=vault.index)
    new_machine()
    with open_index(url, vault.key) as remote, open_index(url, vault.key) as unread:
        page = Page(browser, host((made := create_app(remote, vault.key))[0]) + made[1], DESKTOP)
        server.kill()
        server.wait()
        page.press("#words", "a dog\n")
        assert (page.text("#error"), len(page.all(".frame img"))) == ("", 6)
        page.press("[name=path]", "taken\n")
        page.click(".frame")
        assert (page.large(), url in page.text("#problem")) == (["old/taken.jpg", 192], True)
        page.type(Keys.ESCAPE)
        page.press(".download")
        assert f"no answer from {url}" in page.text("#error")

        new_machine()
        page = Page(browser, host((made := create_app(unread, vault.key))[0]) + made[1], DESKTOP)
        page.wait(lambda: f"no answer from {url}" in page.text("#error"))
        serve(index.path, "--port", url.rpartition(":")[2])
        page.click("#retry")
        assert (page.text("#error"), len(page.all(".frame img"))) == ("", 6)
        page.click(".card:last-child .frame")
        assert (page.large(), page.text("#problem")) == (["old/taken.jpg", 900], "")
