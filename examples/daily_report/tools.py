"""The tools of a daily report: fetch pages, extract their text, summarise it, and publish after approval."""

import re
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import urlopen

from agent_reach import ReachToolError, register


class _Page(HTMLParser):
    def __init__(self, html: str) -> None:
        super().__init__()
        self.links: list[str] = []
        self.texts: dict[str, list[str]] = {"title": [], "p": []}
        self.feed(html)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.links += [value for name, value in attrs if (tag, name) == ("a", "href") and value]

    def handle_data(self, data: str) -> None:
        if self.lasttag in self.texts and data.strip():
            self.texts[self.lasttag].append(data.strip())


def _read(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise ReachToolError(f"{url} is not a web address.")
    with urlopen(url, timeout=4) as response:
        return response.read().decode()


@register(output_format='[{"url": "...", "html": "..."}]')
def fetch_pages(site: str) -> list[dict[str, str]]:
    """Fetch the pages that a site's front page links to.

    Args:
        site: The address of the front page, ending in a slash.
    """
    links = [urljoin(site, link) for link in _Page(_read(site)).links]
    return [{"url": link, "html": _read(link)} for link in links if link.startswith(site)]


@register(risk="low", output_format='[{"title": "...", "text": "..."}]')
def extract_articles(pages: list[dict[str, str]]) -> list[dict[str, str]]:
    """Extract the title and the text from fetched pages.

    Args:
        pages: Pages, each with its html.
    """
    texts = [_Page(page["html"]).texts for page in pages]
    return [{"title": " ".join(text["title"]), "text": " ".join(text["p"])} for text in texts]


@register(risk="low", output_format='{"markdown": "...", "count": 2}')
def summarise(articles: list[dict[str, str]]) -> dict[str, object]:
    """Summarise articles as a Markdown list, each by its first sentence.

    Args:
        articles: Articles, each with its title and text.
    """
    lines = [f"- **{each['title']}**: {re.split('(?<=[.。])', each['text'])[0]}" for each in articles]
    return {"markdown": "\n".join(lines), "count": len(lines)}


@register(risk="high")
def publish_report(title: str, body: str) -> str:
    """Publish a report by adding it to reports.md.

    Args:
        title: Its heading.
        body: Its text, in Markdown.
    """
    with Path("reports.md").open("a", encoding="utf-8") as reports:
        reports.write(f"# {title}\n\n{body}\n\n")
    return "Published to reports.md."
