"""Draws made-up receipts, and writes what is on each as JSON: train.jsonl to learn from, and new.jsonl to test on."""

import argparse
import json
import random
from datetime import date, timedelta
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

QUESTION = "Give the receipt's shop, date, total and payment as JSON."
NAMES = ["Maple", "Harbor", "Sunny", "Copper", "Willow", "North", "Amber", "River", "Cedar", "Lucky", "Stone"]
TRADES = ["Bakery", "Market", "Cafe", "Grocer", "Deli", "Kitchen", "Pantry"]
GOODS = ["Bread", "Coffee", "Apples", "Cheese", "Soup", "Tea", "Olives", "Honey", "Rice"]


def receipt(chance: random.Random) -> tuple[Image.Image, dict[str, str]]:
    """A picture, and its fields. They are not simply copied: the date is reordered, and a brand becomes `card`."""
    shop = f"{chance.choice(NAMES)} {chance.choice(TRADES)}"
    day = date(2024, 1, 1) + timedelta(chance.randrange(1000))
    prices = {good: chance.randrange(100, 2500) / 100 for good in chance.sample(GOODS, chance.randint(2, 3))}
    tax = round(0.08 * sum(prices.values()), 2)
    total = sum(prices.values()) + tax
    paid_by = chance.choice(["CASH", "CASH", "VISA", "AMEX"])
    paid = 10 * (total // 10 + 1) if paid_by == "CASH" else total
    lines = [*prices.items(), ("Tax", tax), ("TOTAL", total), (paid_by, paid)]

    picture = Image.new("RGB", (384, 448), tuple(chance.randint(235, 255) for _ in range(3)))
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(chance.randint(24, 28))
    pen.text((192, 45), shop.upper(), "black", ImageFont.load_default(34), "mm")
    pen.text((192, 95), f"{day:%m/%d/%Y}", "black", font, "mm")
    for row, (name, amount) in enumerate(lines):
        pen.text((40, 160 + 44 * row), name, "black", font, "lm")
        pen.text((344, 160 + 44 * row), f"${amount:.2f}", "black", font, "rm")
    picture = picture.rotate(chance.uniform(-3, 3), Image.Resampling.BICUBIC, fillcolor="grey")
    payment = "cash" if paid_by == "CASH" else "card"
    return picture, {"shop": shop, "date": f"{day}", "total": f"{total:.2f}", "payment": payment}


def draw(folder: Path, name: str, count: int) -> None:
    chance = random.Random(name)
    (folder / name).mkdir(parents=True, exist_ok=True)
    with (folder / f"{name}.jsonl").open("w") as rows:
        for number in range(count):
            picture, fields = receipt(chance)
            picture.save(folder / name / f"{number}.png")
            messages = [
                {"role": "user", "content": f"<image>{QUESTION}"},
                {"role": "assistant", "content": json.dumps(fields)},
            ]
            print(json.dumps({"images": [f"{name}/{number}.png"], "messages": messages}), file=rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=int, default=40)
    parser.add_argument("--new", type=int, default=20)
    options = parser.parse_args()
    draw(Path(__file__).parent, "train", options.train)
    draw(Path(__file__).parent, "new", options.new)
