"""Every page that evit writes shows all of its figures on a phone."""

import numpy as np
import pytest

from evit_jax.evaluation.pages import render_page, write_page
from evit_jax.experiments.experiment import Row, write_results

LONG = "a_name_that_has_no_place_to_break_" * 2
# The cells and pictures that reach past the screen, or that a phone has shrunk too far to be read.
HIDDEN = """
document.querySelectorAll("details").forEach(each => each.open = true);
const width = document.documentElement.clientWidth;
return [...document.querySelectorAll("td, img, li, p")].filter(each => {
    const box = each.getBoundingClientRect();
    if (each.tagName == "IMG") return box.right > width || box.width < Math.min(100, each.naturalWidth)
        || (each.alt.match(/against|each run|t-SNE/) && box.width < 0.45 * each.naturalWidth);
    const overflows = each.scrollWidth > each.clientWidth + 1;
    return each.textContent.trim() && (box.right > width || !box.width || overflows);
}).map(each => each.alt || each.textContent);
"""


def show(browser, page, width=390):
    screen = {"width": width, "height": 844, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get(page.as_uri())
    return browser.execute_script(HIDDEN)


def test_a_cell_gets_its_heading_as_text():
    body = "<table><tr><th></th><th>{{ name }}</th><th>b</th></tr>{{ rows | safe }}</table>"
    page = render_page("", body, name='"><i>', rows="<tr><td>x</td><td>1</td><td>2</td></tr>" * 2)
    assert page.count('<td data-heading="&#34;&gt;&lt;i&gt;">1</td><td data-heading="b">2') == 2


def test_a_wide_table_becomes_cards(browser, tmp_path):
    scores = [{"map_at_100_hits": 0.5, "map_at_100": 0.25}] * 2
    rows = [Row("", {"config": LONG, "optimiser.rate": str(rate)}, scores, [], [LONG]) for rate in (1, 2)]
    write_results(tmp_path, LONG, rows)
    assert show(browser, tmp_path / "report.html") == []
    shown = "return [...document.querySelectorAll('td')].map(td => getComputedStyle(td, '::before').content)"
    assert '"strict"' in browser.execute_script(shown)
    show(browser, tmp_path / "report.html", 1280)
    assert '"strict"' not in browser.execute_script(shown)
    write_page(tmp_path / "wide.html", "", '<p style="width: 30rem">too wide</p>')
    assert show(browser, tmp_path / "wide.html") == ["too wide"]


@pytest.mark.slow
def test_the_audit_and_the_report_hide_nothing(browser, evit, photo_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert evit("audit", photo_folder, "--limit", 12, "--steps", 2, "--puzzles", 1).status == 0
    ids = [f"{number}.jpg" for number in range(30)]
    labels = "".join(f"{name},{LONG}{number % 3}\n" for number, name in enumerate(ids))
    (tmp_path / "labels.csv").write_text(f"file,label\n{labels}")
    for seed, name in enumerate(names := ["first.npz", f"{LONG}.npz"]):
        np.savez(
            name, ids=ids, embeddings=np.random.default_rng(seed).normal(size=(30, 8)).astype(np.float32)
        )
    assert evit("evaluate", *names, "--labels", "labels.csv", "--report", "report.html").status == 0
    for page in ("audit.html", "report.html"):
        assert show(browser, tmp_path / page) == []
