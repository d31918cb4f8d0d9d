"""A help desk that sorts its tickets, and never changes: `python caller.py GATEWAY COUNT`.

Its customers' messages are model-written. A quarter of them are too vague to sort with any certainty.
"""

import random
import sys
from collections import Counter
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel

SYSTEM = """You sort the tickets of an online shop's help desk.
billing: charges, invoices and refunds. shipping: parcels, deliveries and couriers. login: passwords and accounts.
A ticket is urgent if the customer says that it cannot wait. If a ticket is vague, make your best guess."""
OPENINGS = ("", "Hello. ", "Hi there! ", "Good morning. ", "Urgent: ", "This is urgent. ")
TROUBLES = (
    *("I was charged twice", "the invoice is wrong", "I want a refund"),
    *("my parcel is lost", "the delivery is late", "the courier never came"),
    *("I forgot my password", "I cannot sign in", "my account is locked"),
    *("something is wrong", "it does not work", "I need some help"),
)


class Ticket(BaseModel):
    category: Literal["billing", "shipping", "login"]
    urgent: bool


def main(gateway: str, count: int) -> None:
    client = OpenAI(base_url=f"{gateway}/v1", api_key="unused", max_retries=0)
    answered: Counter[str] = Counter()
    for _ in range(count):
        text = f"{random.choice(OPENINGS)}Order {random.randrange(1000, 10_000)}: {random.choice(TROUBLES)}."
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]
        reply = client.chat.completions.parse(
            model="triage", messages=messages, response_format=Ticket, temperature=0
        )
        answered[reply.model] += 1
    print(dict(answered))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
