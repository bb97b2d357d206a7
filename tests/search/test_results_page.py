"""The results page, in headless Chromium."""

import io

from selenium.webdriver.common.by import By

from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.cipher.keys import OwnerKey

NAMES = ["<img src=x onerror=document.title='x'>.jpg", '"><script>document.title=1</script>{{7*7}}&amp;.png']
LOCKED = "<b>locked<i>.jpg"


def test_pictures_show_and_markup_in_names_stays_text(
    evit, browser, archive, index, url, make_photo, tmp_path
):
    for number, (name, kind) in enumerate(zip(NAMES, ("JPEG", "TIFF"), strict=True)):
        make_photo(0, number).save(photo := io.BytesIO(), kind)
        index.put(f"{number}.jpg", [encrypt_bytes(photo.getvalue(), archive.key, name, scheme="shuffled")])
    index.put(
        LOCKED,
        [
            encrypt_bytes(
                (archive.photos / "kind3/photo0.jpg").read_bytes(), OwnerKey.generate(), scheme="shuffled"
            )
        ],
    )
    make_photo(0, 0).save(query := tmp_path / "<u>query.jpg")

    outcome = evit("search", url, query, "--key", archive.key_file, "--html", tmp_path / "page.html")
    assert (outcome.status, outcome.err.startswith(f"{LOCKED}: wrong key")) == (1, True)
    browser.get((tmp_path / "page.html").as_uri())

    assert browser.title == "Search results"
    assert [name.text for name in browser.find_elements(By.CLASS_NAME, "name")] == [
        query.name,
        *NAMES,
        LOCKED,
    ]
    pictures = browser.find_elements(By.TAG_NAME, "img")
    assert [(p.get_attribute("alt"), p.get_property("naturalWidth")) for p in pictures] == [
        (name, 240) for name in (query.name, *NAMES)
    ]
    assert not browser.find_elements(By.CSS_SELECTOR, "script, b, i, u, [onerror]")
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
