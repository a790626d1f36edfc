"""What a browser finds behind the link to MLflow that `craftline ui` prints."""

import re
from contextlib import closing

from playwright.sync_api import expect

PATIENCE = 180_000  # milliseconds


def assert_opens_on_the_runs(link, browser):
    """The experiment must have its report. A new page has no cookie, and remembers no choice of menus."""
    with closing(browser.new_page(viewport={"width": 1500, "height": 1000})) as page:
        assert page.goto(link.replace("token=", "token=earlier")).status == 403
        expect(page.locator("body")).to_contain_text("This link has expired")

        address = link.partition("/?")[0]
        page.context.add_cookies([{"name": "craftline-00000000", "value": "earlier", "url": address}])
        assert page.goto(address).status == 403
        expect(page.locator("body")).to_contain_text("Your login has expired")

        page.goto(link)
        page.get_by_role("link", name=re.compile("^baseline ")).click(timeout=PATIENCE)
        expect(page.get_by_role("link", name="awr_policy[baseline/0]", exact=True)).to_be_visible(timeout=PATIENCE)
        expect(page.get_by_role("link", name="Model registry")).to_be_visible()  # GenAI's menus have none
        assert "token" not in page.url
