"""The MLflow UI and the status page, as a browser shows them."""

import shutil
from pathlib import Path

import pytest
from loops import URI
from test_status import HOSTILE, labelled, register

import mlflow_conformal as mc
from mlflow_conformal.cli.server import running

pytestmark = pytest.mark.browser


def test_an_alarm_leads_every_page_and_users_text_stays_text(store, store_uri):
    from playwright.sync_api import expect, sync_playwright

    register()
    mc.promote("models:/price/1", *labelled(2000, 2))
    X, y = labelled(1000, 3)
    run_id = mc.check(URI, X, y + 3 * (X["shop"] == HOSTILE)).run_id
    mc.status("price", html="status.html")
    program = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))))
    flags = "--backend-store-uri", store_uri, "--workers", "1"
    with running("server", *flags) as server, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page()
        local = (server.url, "file:", "data:", "blob:")
        page.route(lambda url: not url.startswith(local), lambda route: route.abort())
        pages = [f"{server.url}/#/models/price{path}" for path in ("", "/versions/1")]
        for url in (Path("status.html").absolute().as_uri(), *pages):
            page.goto(url)
            expect(page.get_by_text("ALARM: version 1").first).to_be_in_viewport(timeout=60_000)
            assert page.locator("img[src=x]").count() == 0
            assert "wrote the lines" not in page.inner_text("body")
        link = page.get_by_role("link", name="Evidence").first.get_attribute("href")
        page.goto(f"{server.url}/{link}")
        expect(page.get_by_text("Failed").first).to_be_visible(timeout=60_000)
        assert run_id in page.url and HOSTILE in page.inner_text("body")
