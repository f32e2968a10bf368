"""Reading the HTML that gpuslab shows."""

import html.parser

HOSTILE = '<script>"&'


class Page(html.parser.HTMLParser):
    def __init__(self, value):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(value._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}

    def handle_data(self, data):
        self.text += data
