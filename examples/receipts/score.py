"""Sends the new receipts to the gateway, and prints each field's accuracy: `python score.py GATEWAY MODEL`."""

import base64
import json
import sys
from pathlib import Path
from typing import Literal

from openai import LengthFinishReasonError, OpenAI
from pydantic import BaseModel, Field


class Receipt(BaseModel):
    shop: str = Field(max_length=30)
    date: str = Field(pattern=r"^[0-9]{4}-[0-9]{2}-[0-9]{2}$")
    total: str = Field(pattern=r"^[0-9]{1,4}\.[0-9]{2}$")
    payment: Literal["cash", "card"]


def read(client: OpenAI, model: str, picture: Path, question: str) -> dict[str, str]:
    url = f"data:image/png;base64,{base64.b64encode(picture.read_bytes()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    try:
        reply = client.chat.completions.parse(
            model=model,
            messages=[{"role": "user", "content": content}],
            response_format=Receipt,
            temperature=0,
        )
    except LengthFinishReasonError:
        return {}
    return reply.choices[0].message.parsed.model_dump()


def main(gateway: str, model: str) -> None:
    client, folder = OpenAI(base_url=f"{gateway}/v1", api_key="unused"), Path(__file__).parent
    rows = [json.loads(line) for line in (folder / "new.jsonl").read_text().splitlines()]
    right = dict.fromkeys(Receipt.model_fields, 0)
    for row in rows:
        question, answer = (message["content"] for message in row["messages"])
        found = read(client, model, folder / row["images"][0], question.removeprefix("<image>"))
        for field, value in json.loads(answer).items():
            # An untrained model cannot know that we want no capitals, so it is not marked down for them.
            right[field] += found.get(field, "").strip().lower() == value.lower()
    for field, count in right.items():
        print(f"{field:8}{count:3} of {len(rows)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
