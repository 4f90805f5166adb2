"""Seeded documents with facts to ask about, and prompts that hold them in any order."""

import random
from typing import NamedTuple

SYSTEM = "You answer questions about the documents that follow. Use only what the documents say, and be brief."
NEW_ORDER = (2, 0, 3, 1)
"""No document keeps its place, or the one before it."""

NAMES = ["Alder", "Brixton", "Corvin", "Dunmore", "Elmwood", "Fenwick", "Garnet", "Harlow", "Ingram", "Juniper"]
PEOPLE = ["Maria Lopez", "John Becker", "Anna Petrov", "David Chen", "Laura Rossi", "Peter Novak", "Sara Khan"]
CITIES = ["Lisbon", "Oslo", "Dublin", "Vienna", "Prague", "Madrid", "Boston", "Toronto"]
COLOURS = ["green", "yellow", "purple", "orange", "black", "silver"]
FRUITS = ["apples", "cherries", "lemons", "peaches", "plums", "grapes"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]
METALS = ["copper", "bronze", "steel", "aluminum", "brass", "titanium"]
LANGUAGES = ["Greek", "Latin", "Arabic", "Swedish", "Polish", "Hebrew"]
ANIMALS = ["fox", "heron", "wolf", "beaver", "falcon", "turtle"]
YEARS, CODES, COUNTS = (list(map(str, each)) for each in (range(1820, 1990), range(1000, 10000), range(21, 99)))

# For each subject: three kinds of fact, and the people and things of the text around them.
SUBJECTS = {
    "station": (
        {"manager": PEOPLE, "door code": CODES, "year of opening": YEARS},
        ["The night shift", "A technician", "The inspector", "An apprentice", "The repair crew"],
        ["the pumps", "the intake pipes", "the pressure gauges", "the spare valves", "the filters", "the tanks"],
    ),
    "ship": (
        {"home port": CITIES, "hull colour": COLOURS, "crew size": COUNTS},
        ["The first mate", "A deckhand", "The cook", "The navigator", "The morning watch"],
        ["the ropes", "the lifeboats", "the sea charts", "the cargo nets", "the anchors", "the cabins"],
    ),
    "farm": (
        {"main crop": FRUITS, "market day": DAYS, "mascot": ANIMALS},
        ["The farmer", "A neighbour", "The shepherd", "A hired hand", "The oldest daughter"],
        ["the fences", "the barns", "the ditches", "the ladders", "the seed boxes", "the wagons"],
    ),
    "museum": (
        {"roof metal": METALS, "language of the oldest book": LANGUAGES, "ticket price": COUNTS},
        ["The curator", "A volunteer", "The guard", "A student", "The restorer"],
        ["the frames", "the glass cases", "the labels", "the old maps", "the lamps", "the benches"],
    ),
}
VERBS = ["checks", "cleans", "counts", "looks over", "takes pictures of", "writes a note about", "asks about"]
TIMES = ["before lunch", "after a storm", "when there is time", "early in the spring", "at dusk", "now and then"]


class Fact(NamedTuple):
    question: str
    opening: str
    """The sentence that states the fact, up to its `value`."""
    value: str


def generate(tokenizer, seed, *, alike):
    """The tokens of four documents, 300 to 375 each, and their twelve facts.

    If they are `alike`, all state the same three kinds of fact, with different values. Otherwise no kind recurs.
    """
    rng = random.Random(f"{seed} {alike}")
    subjects = [list(SUBJECTS)[seed % 4]] * 4 if alike else rng.sample(list(SUBJECTS), 4)
    values = {kind: rng.sample(choices, 4) for kinds, *_ in SUBJECTS.values() for kind, choices in kinds.items()}
    documents, facts = [], []
    for index, (name, subject) in enumerate(zip(rng.sample(NAMES, 4), subjects, strict=True)):
        kinds, people, things = SUBJECTS[subject]
        place = f"the {name} {subject}"
        own = [Fact(f"What is the {k} of {place}?", f"The {k} of {place} is", f" {values[k][index]}") for k in kinds]
        sentences, least = [f"{fact.opening}{fact.value}." for fact in own], rng.randint(300, 360)
        while len(tokens := _encode(tokenizer, f"Notes on {place}.\n{' '.join(sentences)}\n\n")) < least:
            filler = " ".join(rng.choice(words) for words in (people, VERBS, things, TIMES))
            sentences.insert(rng.randint(0, len(sentences)), f"{filler}.")
        documents.append(tokens)
        facts += own
    return documents, facts


def context(tokenizer, documents, order=range(4)):
    """A prompt up to its question, in SmolLM2's chat format, and where the documents lie in it."""
    tokens, segments = _encode(tokenizer, f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n"), []
    for index in order:
        segments.append((len(tokens), len(tokens) + len(documents[index])))
        tokens += documents[index]
    return tokens, segments


def question(tokenizer, fact):
    """The rest of the prompt, which begins the answer too, and the tokens that complete it truly."""
    rest = f"{fact.question}<|im_end|>\n<|im_start|>assistant\n{fact.opening}"
    return _encode(tokenizer, rest), _encode(tokenizer, fact.value)


def _encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)
