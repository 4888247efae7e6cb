"""A browser without scripts: it reads pages as trees, and posts their forms as they stand."""

from lxml import html
from studio_process import wait_until


class Tab:
    """One page as it was when it was shown. Each move gives a new one, so an old one can still be used."""

    def __init__(self, client, response):
        self.client, self.response = client, response
        self.path, self.tree = response.url.path, html.fromstring(response.text or "<p></p>")

    @classmethod
    def at(cls, client, address):
        """Once the page has stopped waiting for a file or for a plan."""
        tab = cls(client, client.get(address, follow_redirects=True))
        return tab.settled()

    def settled(self):
        tab = self

        def waits_no_more():
            nonlocal tab
            if tab.path.startswith("/new") and (again := tab.all("//*[@hx-select='#content']/@hx-get")):
                tab = Tab(self.client, self.client.get(again[0], follow_redirects=True))
                return None
            return tab

        return wait_until(waits_no_more)

    @property
    def step(self):
        return self.path.rpartition("/")[2]

    def go(self, step):
        return Tab.at(self.client, f"{self.path.rpartition('/')[0]}/{step}")

    def reload(self):
        assert self.response.request.method == "GET", "a reload would post the form again"
        return Tab.at(self.client, self.response.url)

    def all(self, xpath):
        return self.tree.xpath(xpath)

    def text(self, xpath="//main"):
        return " ".join(" ".join(element.text_content() for element in self.all(xpath)).split())

    @property
    def heading(self):
        return self.text("//h1")

    @property
    def notices(self):
        return self.text("//*[contains(@class, 'notice')]")

    def problem(self, field):
        return self.text(f"//*[@id='{field}-problem']")

    def value(self, field):
        (control,) = self.all(f"//*[@name='{field}'][not(self::button)]")
        return _as_sent(control, control.value or "")

    def _form(self, element, typed):
        (form,) = element.xpath("ancestor-or-self::form")
        values = {name: _as_sent(form.inputs[name], value) for name, value in form.form_values()}
        assert typed.keys() <= set(form.inputs.keys()), "the form has no such field"
        return form, {name: value for name, value in (values | typed).items() if value is not None}

    def press(self, label, **typed):
        """A field that is typed as None is unticked."""
        button, *_ = self.all(f"//button[starts-with(normalize-space(), '{label}')][not(@disabled)]")
        if address := button.get("hx-post"):
            sends_form = button.xpath("ancestor::form") and button.get("hx-params") != "none"
            return self._by_script(address, data=self._form(button, typed)[1] if sends_form else {})
        form, values = self._form(button, typed)
        values |= {button.get("name"): button.get("value")} if button.get("name") else {}
        return Tab(self.client, self.client.post(form.action, data=values, follow_redirects=True)).settled()

    def type(self, **typed):
        """What the page is sent back as the form is kept."""
        form, values = self._form(self.all(f"//*[@name='{next(iter(typed))}']")[0], typed)
        return self._by_script(form.get("hx-post"), data=values)

    def drop(self, name, content, **along):
        (address,) = self.all("//form[@class='drop']/@hx-post")
        return self._by_script(address, files={"file": (name, content)}, data=along)

    def _by_script(self, address, **body):
        response = self.client.post(address, headers={"HX-Request": "true"}, **body)
        if to := response.headers.get("HX-Redirect"):
            return Tab.at(self.client, to)
        return Tab(self.client, response)


def _as_sent(control, value):
    """Where lxml differs from a browser."""
    if isinstance(control, html.RadioGroup):
        return next(one.get("value") for one in control if one.checked)
    return value.removeprefix("\n") if control.tag == "textarea" else value


def begin(studio, name=None, content=None):
    """A new draft, on this file if one is given."""
    tab = Tab.at(studio.client, "/new")
    return tab.drop(name, content) if name else tab


def recipe_started_from(studio, review):
    started = review.press("Start training")
    assert started.path.startswith("/runs/"), started.notices
    return studio.wait_for_run(started.step)["recipe"]
