"""The gateway's part in a request's pictures: it fetches those that are named by a URL on an allowed host.

Endpoints fetch nothing. Any other URL is passed on as it is, which only a hosted model's provider can use.
"""

from collections.abc import Collection
from dataclasses import replace

from starlette.concurrency import run_in_threadpool

from modelyard.chat.pictures import (
    PictureError,
    data_url,
    is_data_url,
    part_url,
    picture_size,
    referenced_hash,
    replace_pictures,
)
from modelyard.registry.pictures import urls_in
from modelyard.serving.apis import ApiRequest, Json, invalid_field
from modelyard.store.sources.pictures import fetch_picture, host_of, shown_url

_MAX_FETCHED, _MAX_FETCHED_BYTES = 32, 32 << 20


async def with_fetched_pictures(chat: Json, hosts: Collection[str]) -> Json:
    """A chat request with data URLs for the pictures that may be fetched."""
    if not (urls := [url for url in urls_in(chat.get("messages")) if not is_data_url(url)]):
        return chat
    # A hash names a picture that someone else sent. Knowing it must not be enough to have the picture stored again.
    if any(map(referenced_hash, urls)):
        raise invalid_field("messages", "a `picture:` URL only names a stored picture. Send a data: URL.")
    # A bucket is read with this machine's credentials, so only a dataset may name one.
    wanted = {url for url in urls if url.lower().startswith("http") and host_of(url) in hosts}
    if len(wanted) > _MAX_FETCHED:
        raise invalid_field(
            "messages", f"at most {_MAX_FETCHED} pictures of a request are fetched. Send fewer."
        )
    fetched = await run_in_threadpool(_fetch_all, wanted, hosts) if wanted else {}
    return chat | {"messages": replace_pictures(chat["messages"], lambda url: fetched.get(url, url))}


def _fetch_all(urls: Collection[str], hosts: Collection[str]) -> dict[str, str]:
    fetched, size = {}, 0
    for url in urls:
        try:
            picture_size(data := fetch_picture(url, hosts), f"The picture {shown_url(url)}")
        except PictureError as error:
            raise invalid_field("messages", str(error)) from None
        if (size := size + len(data)) > _MAX_FETCHED_BYTES:
            raise invalid_field(
                "messages", f"its pictures take over {_MAX_FETCHED_BYTES >> 20} MB. Scale them down."
            )
        fetched[url] = data_url(data)
    return fetched


def inline_size(chat: Json) -> int:
    """How many characters a request's pictures take."""
    return sum(map(len, urls_in(chat.get("messages"))))


def is_self_contained(request: ApiRequest) -> bool:
    """Whether the reply depends only on text and pictures in the request, so that our model can be held to it."""
    if not (urls := urls_in(messages := request.chat.get("messages"))):
        return request.is_text
    parts = [
        part for turn in messages or () if isinstance(turn.get("content"), list) for part in turn["content"]
    ]
    rest = {"messages": [{"content": [part for part in parts if part_url(part) is None]}]}
    return all(map(is_data_url, urls)) and replace(request, chat=request.chat | rest).is_text
