"""Chromium and Firefox behind the same few methods, so that one test of the report's page runs in both.

Playwright drives Chromium. It cannot drive a stock Firefox, so Marionette does that.
"""

import contextlib
import json
import shutil
import socket
import time

import pytest

_WIDTH, _HEIGHT = 1300, 1000
_PATIENCE = 30  # seconds, for a loaded machine


class Browser:
    """One tab. A subclass has `js`, `press`, `drag`, `reload`, `set_dark` and `_go`."""

    def open(self, path, fragment=""):
        """Load the page anew, even if it is open already."""
        self._go("about:blank")
        self._go(path.as_uri() + fragment)
        self.wait_for_page()

    def wait_for_page(self):
        self.wait("document.body?.dataset.state")
        assert self.js("document.body.dataset.state") == "ready", self.text("#failure")
        self.js("(window.errors = [], addEventListener('error', (event) => errors.push(event.message)))")

    def wait(self, expression):
        deadline = time.monotonic() + _PATIENCE
        while not self.js(f"Boolean({expression})"):
            assert time.monotonic() < deadline, f"It never came true: {expression}"
            time.sleep(0.02)

    def on(self, selector, expression):
        """The value of `expression`, in which `it` is the first element that `selector` finds."""
        return self.js(f"((it) => {expression})(document.querySelector({json.dumps(selector)}))")

    def each(self, selector, expression="it.textContent"):
        return self.js(f"[...document.querySelectorAll({json.dumps(selector)})].map((it) => {expression})")

    def text(self, selector):
        """What a reader sees of it."""
        return self.on(selector, "it.checkVisibility() ? it.innerText.trim() : ''")

    def focus(self, selector):
        self.on(selector, "it.focus()")

    def focused(self, selector):
        return self.js(f"document.activeElement.matches({json.dumps(selector)})")

    def select(self, selector, text):
        """Choose an option, as its list would."""
        choose = f"it.selectedIndex = [...it.options].findIndex((one) => one.text === {json.dumps(text)})"
        self.on(selector, f"({choose}, it.dispatchEvent(new Event('change')))")

    def place(self, selector, x=0.5, y=0.5):
        """The pixel at these fractions of an element's width and height."""
        self.on(selector, "it.scrollIntoView({block: 'center'})")
        left, top, width, height = self.on(
            selector, "Object.values(it.getClientRects()[0].toJSON()).slice(0, 4)"
        )
        return round(left + x * width), round(top + y * height)

    def click(self, selector, x=0.5, y=0.5):
        self.drag(*[self.place(selector, x, y)] * 2)

    def history(self, by):
        before = self.js("location.hash")
        self.js("(addEventListener('popstate', () => (window.popped = true)), window.popped = false)")
        self.js(f"history.go({by})")
        self.wait(f"window.popped && location.hash !== {json.dumps(before)}")


class _Chromium(Browser):
    def __init__(self, page):
        self._page = page
        self._go, self.js = page.goto, page.evaluate

    def press(self, *keys):
        for key in keys:
            self._page.keyboard.press(key)

    def drag(self, start, end):
        mouse = self._page.mouse
        mouse.move(*start)
        mouse.down()
        mouse.move(*end, steps=2)
        mouse.up()

    def reload(self):
        self._page.reload()
        self.wait_for_page()

    def set_dark(self, is_dark):
        self._page.emulate_media(color_scheme="dark" if is_dark else "light")


class _Firefox(Browser):
    def __init__(self, client):
        self._client = client
        self._go = client.navigate

    def js(self, expression):
        # As JSON, since Marionette would hand back references to some objects.
        script = f"return JSON.stringify(({expression}) ?? null)"
        return json.loads(self._client.execute_script(script, sandbox=None))

    def press(self, *keys):
        from marionette_driver.keys import Keys

        actions = self._client.actions.sequence("key", "keyboard")
        for key in keys:
            names = (
                key.replace("Arrow", "")
                .replace("Page", "Page_")
                .replace("Backspace", "Back_space")
                .split("+")
            )
            codes = [name if len(name) == 1 else getattr(Keys, name.upper()) for name in names]
            for code in codes:
                actions.key_down(code)
            for code in reversed(codes):
                actions.key_up(code)
        actions.perform()

    def drag(self, start, end):
        mouse = self._client.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
        mouse.pointer_move(*start).pointer_down()
        if end != start:
            mouse.pointer_move(*end, duration=50)
        mouse.pointer_up().perform()

    def reload(self):
        self._client.refresh()
        self.wait_for_page()

    def set_dark(self, is_dark):
        self._client.set_pref("layout.css.prefers-color-scheme.content-override", 0 if is_dark else 1)


@contextlib.contextmanager
def launched(name, folder):
    """A `Browser` that reaches no network, with its profile in `folder`. Without one, the test is skipped."""
    programs = {"chromium": ("chromium", "chromium-browser"), "firefox": ("firefox-esr", "firefox")}[name]
    if not (program := next(filter(None, map(shutil.which, programs)), None)):
        pytest.skip(f"needs {name} on PATH")
    if name == "chromium":
        with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
            with contextlib.closing(driver.chromium.launch(executable_path=program)) as browser:
                viewport = {"width": _WIDTH, "height": _HEIGHT}
                yield _Chromium(browser.new_context(offline=True, viewport=viewport).new_page())
        return
    marionette = pytest.importorskip("marionette_driver.marionette")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    prefs = {"network.dns.disabled": True, "network.proxy.type": 0, "accessibility.tabfocus": 7}
    files = {"workspace": str(folder), "gecko_log": str(folder / "gecko.log")}
    client = marionette.Marionette(bin=program, port=port, headless=True, prefs=prefs, **files)
    try:
        client.start_session()
        client.set_window_rect(width=_WIDTH, height=_HEIGHT)
        yield _Firefox(client)
    finally:
        client.quit(in_app=False)
        client.cleanup()
