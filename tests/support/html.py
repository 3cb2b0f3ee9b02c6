"""What the tests of pages share: reading a page as a browser would, and work with awkward names."""

import json
from html.parser import HTMLParser
from unittest.mock import patch

from gridfleet.web.pages import analyses
from support import servers

REQUEST = "<img src=x onerror=alert(1)>'\"&amp;</script>/../?#"
SITE = "<b>T2</b>%{x}"
FAULT = "<a href='x'>f</a>"
ERROR = "<i>no</i> {{7*7}}"
MARKUP = {
    "description": "<h1>hello</h1>",
    "sites": [{"name": SITE}],
    "requests": [{"name": REQUEST, "events": 2, "events_per_job": 1, "destination": SITE}],
    "faults": [{"name": FAULT, "target": SITE, "duration": "100m", "error": ERROR}],
}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html = html
        self.figures, self.links, self.tags = {}, [], set()
        self.sections, self.rows = {}, []
        self._section, self._in_cell = None, False
        self.feed(html.replace("<wbr>", ""))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        if "data-figure" in attributes:
            self.figures[attributes["id"][5:]] = json.loads(attributes["data-figure"])
        if tag == "a":
            self.links.append(attributes["href"])
        elif tag == "section":
            self._section = attributes.get("id")
            self.sections[self._section] = ""
        elif tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")
        if tag == "section":
            self._section = "outside"

    def handle_data(self, data):
        if self._section in self.sections:
            self.sections[self._section] += data
        if self._in_cell:
            self.rows[-1][-1] = " ".join(f"{self.rows[-1][-1]} {data}".split())

    def text(self, section):
        return " ".join(self.sections[section].split())

    def row(self, first):
        """By the headings of its table."""
        place = next(n for n, row in enumerate(self.rows) if row[0] == first)
        headings = next(
            r for r in self.rows[place::-1] if r[0] in ("name", "site", "key", "reason")
        )
        return dict(zip(headings, self.rows[place], strict=True))

    def traces(self, figure):
        return {trace.get("name"): trace for trace in self.figures[figure]["data"]}


def visitor(db="t.db"):
    """Gets pages, and waits for their figures however loaded the machine is."""
    client = servers.client(db)

    def get(address, status=200):
        with patch.object(analyses, "PAGE_WAIT", 100):
            reply = client.get(f"/{address}")
        assert reply.status_code == status, reply.text
        return Page(reply.text)

    return get
