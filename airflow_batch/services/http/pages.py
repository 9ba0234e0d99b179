"""Finds each page's items and the next page, and notices when pages never end, or end too soon."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from airflow_batch.services.http.errors import HttpConnectionError, HttpPagingError
from airflow_batch.services.http.formulas import ResponseFormula
from airflow_batch.services.http.links import next_link
from airflow_batch.services.http.messages import Request
from airflow_batch.services.http.more_pages import sign_of_more
from airflow_batch.values import encode, kind_of, preview

MAX_PAGES = 1_000_000
MAX_EMPTY_PAGES = 1_000
"""In a row. Some services do send an empty page or two in the middle."""
MAX_EQUAL_PAGES = 10
"""In a row. A server that does not know the parameter sends its first page again and again."""

Lead = str | dict[str, Any]
"""The next page's URL, or what changes in the request."""


@dataclass(frozen=True)
class Paging:
    """A stage's `paginate`."""

    items: ResponseFormula
    next: ResponseFormula
    in_body: bool = False
    reads_text: bool = False
    """`items` can make a list of a body that is text, as with `from_json(body)`."""
    expects: bool = False
    """The stage's `expect` judges each page."""


class Pages:
    """One walk through the pages. Each is given to `items` and to `lead`, and then comes `turn`.

    `params` are those of the first request as the stage gave them, so that its numbers are still numbers.
    """

    def __init__(self, paging: Paging, first: Request, params: dict[str, Any]) -> None:
        if paging.in_body and not isinstance(first.body, dict):
            raise HttpPagingError(f'With "in": "body", the body must be an object, but is {kind_of(first.body)}.')
        self._paging, self._request, self._params = paging, first, first.url.params | params
        self._first, self.number = first, 1
        self._count = self._empty = self._equal = 0
        self._last_items: list[Any] = []
        self._answers: Counter[int] = Counter()
        """How often each request has brought the same items, and how often items with the same ids."""
        self._is_scrolling = self._may_have_lost_page = False

    def items(self, page: dict[str, Any]) -> list[Any]:
        items = self._paging.items(self._root(page))
        if items is None and (page["status_code"] == 204 or page["status_code"] >= 300):
            items = []
        if not isinstance(items, list):
            raise HttpPagingError(
                f"paginate.items must yield a list, but yields {kind_of(items)} on page {self.number}. It is an "
                f"expression over {{status_code, headers, body}}, and the body is {preview(page['body'], 200)}"
            )
        if not items and page["status_code"] < 300 and (problem := self._why_not_empty(page["body"])):
            raise HttpPagingError(
                f"paginate.items finds nothing on page {self.number}, {problem}: {preview(page['body'], 200)}"
            )
        self._check_for_circle(items)
        self._check_for_loss()
        self._count += len(items)
        self._empty = 0 if items else self._empty + 1
        self._equal = self._equal + 1 if items and items == self._last_items else 1
        self._last_items = items
        return items

    def lead(self, page: dict[str, Any]) -> Lead | None:
        """None on the last page."""
        lead = self._paging.next(self._root(page))
        if isinstance(lead, str) and lead.lstrip().startswith("<"):
            lead = next_link(lead)
        if lead is False or _is_blank(lead):
            if self.number == 1 and (sign := sign_of_more(page, self._paging.next.paths)):
                raise HttpPagingError(f"paginate.next would stop after the first page, which {sign}.")
            return None
        if not isinstance(lead, str | dict):
            raise HttpPagingError(
                f"paginate.next must yield a URL, an object or null, but yields {preview(lead)} "
                f"on page {self.number}. For a cursor or a page number, write {{name: expression}}. See docs/http.md."
            )
        return lead

    def turn(self, answered: Request, lead: Lead) -> Request:
        """The request for the next page. `answered` is the one for this page, after any redirects."""
        request = self._request
        if isinstance(lead, str):
            request = replace(request, url=answered.url.follow(lead))
            self._params = request.url.params
        elif self._paging.in_body:
            request = request.with_body(_merged(request.body, lead))
        else:
            request = replace(request, url=answered.url.with_params(lead))
            self._params = self._params | lead
        if problem := self._problem(request):
            raise HttpPagingError(
                f"paginate.next of page {self.number} {problem}. It must yield null on the last page. "
                "See docs/http.md#pages."
            )
        self._is_scrolling = self._identity(request) == self._identity(self._request)
        self._check_for_loss()
        self._request, self._may_have_lost_page = replace(request, on_lost_answer=self._note_lost_answer), False
        self.number += 1
        return self._request

    def _why_not_empty(self, body: Any) -> str | None:
        """Why a page without items is no empty page, though a fallback such as `|| []` has made a list of it."""
        if isinstance(body, str) and body.strip() and not self._paging.reads_text:
            return "whose body is not a JSON object or array (for XML or CSV, use save_to and read_file)"
        wanted = self._paging.items.body_fields
        if isinstance(body, dict) and wanted and wanted.isdisjoint(body) and not self._paging.expects:
            failures = {"error", "errors"} - self._paging.next.body_fields
            if any(map(body.get, failures)):
                return "which reports an error"
        return None

    def _check_for_circle(self, items: list[Any]) -> None:
        """A request may be sent again, as with a scroll token, for as long as it brings new items."""
        ids = [item.get("id", item.get("_id", item)) if isinstance(item, dict) else item for item in items]
        # Items may carry the time of the request, so ids count too. But the rows of a time series may all have one id.
        for name, content, most in (("items", items, 1 if items else MAX_EQUAL_PAGES), ("ids", ids, MAX_EQUAL_PAGES)):
            self._answers[answer := hash((self._identity(self._request), name, encode(content)))] += 1
            if self._answers[answer] > most and (name == "items" or ids[:1] != ids[1:2] or len(ids) == 1):
                raise HttpPagingError(
                    f"paginate.next of page {self.number - 1} leads back to a page that has been read. "
                    "It must yield null on the last page. See docs/http.md#pages."
                )

    def _note_lost_answer(self) -> None:
        self._may_have_lost_page = True

    def _check_for_loss(self) -> None:
        """A scroll moves on with each request, so one that was sent again may have skipped a page."""
        if self._is_scrolling and self._may_have_lost_page:
            error = HttpConnectionError(
                f"{self._request} had to be sent again for page {self.number}. Its token is the same for all pages, "
                "so a page may have been lost, and paging must start over. See docs/http.md."
            )
            error.repeatable = True
            self._first.mark_as_done(error)
            raise error

    def _problem(self, request: Request) -> str | None:
        if request.url.origin != self._request.url.origin:
            return f"leads to another host, {request.url.origin}, than the first page's {self._request.url.origin}"
        if self._equal >= MAX_EQUAL_PAGES:
            return f"goes on after {MAX_EQUAL_PAGES} pages with the same items, so the server seems to ignore it"
        if self._empty >= MAX_EMPTY_PAGES:
            return f"goes on after {MAX_EMPTY_PAGES:,} empty pages"
        return f"goes past the limit of {MAX_PAGES:,} pages" if self.number >= MAX_PAGES else None

    def _root(self, page: dict[str, Any]) -> dict[str, Any]:
        request = {"url": self._request.url.text, "params": self._params, "body": self._request.body}
        return page | {"request": request, "page": self.number, "count": self._count}

    def _identity(self, request: Request) -> int:
        return hash((request.url, self._paging.in_body and encode(request.body)))


def _is_blank(lead: Any) -> bool:
    return all(map(_is_blank, lead.values())) if isinstance(lead, dict) else lead is None or lead == ""


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {name: _merged(old.get(name), value) for name, value in new.items()}
