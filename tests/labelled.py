"""Texts whose label follows from one of their words, for a tiny encoder to learn."""

import random

TOPICS = {
    "billing": ["invoice", "charge", "refund"],
    "delivery": ["parcel", "courier", "tracking"],
    "account": ["password", "login", "profile"],
}
FILLERS = ["my", "the", "please", "help", "today", "again", "is", "wrong", "about", "your"]
WORDS = [*FILLERS, *TOPICS, *(word for words in TOPICS.values() for word in words)]
INSTRUCTIONS = "\n".join(
    f"Rule {number}: a {word} is never about your parcel." for number, word in enumerate(WORDS)
)


def labelled(count, seed=0):
    """Pairs of a text and its topic."""
    generator = random.Random(seed)
    for number in range(count):
        topic = list(TOPICS)[number % len(TOPICS)]
        words = [*generator.choices(TOPICS[topic], k=3), *generator.sample(FILLERS, generator.randint(1, 5))]
        yield " ".join(generator.sample(words, len(words))), topic
