"""The page of `evit browse`, in headless Chromium."""

import base64
import io

import pytest
from fastapi.responses import JSONResponse
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import WebDriverWait

from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.cipher.keys import OwnerKey
from evit_jax.client.browse.listen import create_app
from evit_jax.client.sealed.index import open_sealed
from evit_jax.client.sealed.update import update_sealed_index
from evit_jax.client.search import KeylessIndex

MARKUP = "<img src=x onerror=document.title='x'>&amp;" + "long" * 30 + ".jpg"
DESKTOP, PHONE = (1280, 800), (360, 740)

_HAND_OVER = """
const [type, name, data] = arguments, files = new DataTransfer();
files.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name));
const options = { bubbles: true, cancelable: true, dataTransfer: files, clipboardData: files };
return !document.body.dispatchEvent(new (type === "drop" ? DragEvent : ClipboardEvent)(type, options));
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

    def hand_over(self, event, name, data):
        """The page must claim the file, or the browser would leave it to show that."""
        assert self.browser.execute_script(_HAND_OVER, event, name, base64.b64encode(data).decode())
        self.wait()

    def check(self):
        """Nothing is out of reach, comes from elsewhere, or was stopped by the page's own policy."""
        for size, columns in ((DESKTOP, 5), (PHONE, 2)):
            self.resize(size)
            assert self.all("html", "scrollWidth")[0] <= size[0]
            assert len(set(self.all(".card", "offsetLeft"))) == columns
        self.resize(self.size)
        loaded = self.browser.execute_script("return performance.getEntriesByType('resource')")
        assert {entry["name"].startswith(self.link) for entry in loaded} == {True}
        assert [line for line in self.browser.get_log("browser") if line["source"] != "network"] == []
        assert (self.browser.title, self.browser.current_url) == ("evit browse", self.link)
        assert not self.all("[onerror]")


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

    async def failing(scope, receive, send):
        is_down = down and scope.get("path", "").endswith("/card")
        await (JSONResponse({"detail": "no answer"}, 502) if is_down else app)(scope, receive, send)

    page = Page(browser, host(failing) + path, PHONE)
    assert (page.one("#words").is_enabled(), page.one("#filters").is_displayed()) == (False, False)
    assert ("keyless" in page.text("#reason"), page.one("#invitation").is_displayed()) == (True, True)

    page.one("#file").send_keys(str(archive.photos / "kind1/photo2.jpg"))
    page.wait(lambda: page.all(".card"))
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
    assert (page.text("#error"), page.all(".name", "title")[0]) == ("", "kind2/photo3.jpg")

    browser.set_network_conditions(offline=True, latency=0, throughput=0)
    page.press(".like")
    assert page.text("#error").startswith("evit browse does not answer")
