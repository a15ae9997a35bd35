"""Someone at the playground, in a Playwright page."""

from playwright.sync_api import expect


class Visitor:
    def __init__(self, page, server):
        self.page, self.fetched = page, []
        page.on("request", lambda request: self.fetched.append(request.url))
        self.box = page.get_by_placeholder("Type a message")
        self.left, self.right = page.locator("#chat-left"), page.locator("#chat-right")
        page.goto(f"{server.url}/playground/")
        expect(self.number("Strength").last).to_be_disabled()  # the base has none, which loading finds out

    def number(self, label):
        return self.page.get_by_label(f"number input for {label}")

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def open(self, tab):
        self.page.get_by_role("tab", name=tab).click()

    def say(self, text):
        self.box.fill(text)
        self.press("Send")

    def ask(self, text):
        """Waits for every side's answer."""
        self.say(text)
        for panel in self.page.locator("#chat section").all():
            expect(panel.locator(".turn").last.filter(has_text=text)).to_contain_text("tokens/s")

    def choose(self, name, menu="Model"):
        self.page.get_by_label(menu, exact=True).click()
        self.page.get_by_role("option", name=name, exact=True).click()
        expect(self.page.get_by_role("option")).to_have_count(0)  # a list fades out, and both sides have the same names
        if name != "Nothing":
            expect((self.left if menu == "Model" else self.right).locator("h2")).to_have_text(name)

    def type_model(self, name):
        menu = self.page.get_by_label("Model", exact=True)
        menu.fill(name)
        menu.press("Enter")
        expect(self.left.locator("h2")).to_have_text(name)

    def answer(self, panel):
        """The last one, once it is whole."""
        turn = self.page.locator(f"#{panel} .turn").last
        expect(turn).to_contain_text("tokens/s")
        return turn.locator(".answer").text_content()

    def detail(self, name):
        box = self.page.locator(f"#{name} textarea")
        if not box.is_visible():
            self.page.get_by_text("The exact prompt").click()
        return box
