"""Rows and recordings for the tests of tasks. They come from templates, and are model-labelled."""

import itertools
import json
import random
import subprocess

PEOPLE = {
    "The teacher": "Der Lehrer",
    "My sister": "Meine Schwester",
    "The doctor": "Der Arzt",
    "A child": "Ein Kind",
}
DEEDS = {
    "reads a book": "liest ein Buch",
    "buys fresh bread": "kauft frisches Brot",
    "writes a long letter": "schreibt einen langen Brief",
    "opens the window": "öffnet das Fenster",
    "drinks cold water": "trinkt kaltes Wasser",
    "repairs the old car": "repariert das alte Auto",
}
TIMES = {
    "today": "heute",
    "every morning": "jeden Morgen",
    "on Sunday": "am Sonntag",
    "in the evening": "am Abend",
}
PRAISE = [
    "a delight from start to finish",
    "better than I had feared",
    "quietly moving",
    "never dull",
    "worth the wait",
]
BLAME = [
    "a waste of an evening",
    "not as clever as it thinks",
    "slow and overlong",
    "hardly a triumph",
    "forgettable",
]
THINGS = [
    "The film",
    "Her second novel",
    "The concert",
    "This sequel",
    "The last act",
    "Our dinner",
    "The cast",
]
OPENINGS = ["", "Honestly, ", "For all the noise about it, ", "Despite a few surprises, "]
TOPICS = [
    "volcanoes",
    "honey bees",
    "the Roman army",
    "jazz",
    "glaciers",
    "vaccines",
    "chess",
    "coffee",
    "comets",
    "tides",
]
ASPECTS = {
    "Where can I see {}?": "Travellers who hope to come across {} will find a list of the best places here.",
    "How old is our knowledge of {}?": "The earliest written records of {} go back many centuries.",
    "Is there any danger in {}?": "Experts disagree about the risks and harms of {}.",
    "What does research on {} cost?": "Universities spend millions each year to study {}.",
}


def some(rows, count):
    rows = list(rows)
    return random.Random(0).sample(rows, min(count, len(rows)))


def reviews(count):
    verdicts = [*((each, "positive") for each in PRAISE), *((each, "negative") for each in BLAME)]
    parts = some(itertools.product(OPENINGS, THINGS, verdicts), count)
    return [
        {"text": f"{start}{thing} was {said}.".capitalize(), "label": label}
        for start, thing, (said, label) in parts
    ]


def sentence_pairs(count):
    sentences = list(itertools.product(PEOPLE, DEEDS, TIMES))
    return [
        {
            "sentence1": " ".join(one),
            "sentence2": " ".join(other),
            "score": sum(weight for weight, a, b in zip((1.5, 3, 0.5), one, other, strict=True) if a == b),
        }
        for one, other in some(itertools.combinations(sentences, 2), count)
    ]


def queries(count):
    parts = some(itertools.product(TOPICS, ASPECTS.items()), count)
    return [{"query": asked.format(topic), "positive": said.format(topic)} for topic, (asked, said) in parts]


def ranked_pairs(count):
    rows = queries(count)
    others = rows[1:] + rows[:1]
    return [
        {"text": row["query"], "text_pair": passage["positive"], "label": int(passage is row)}
        for row, other in zip(rows, others, strict=True)
        for passage in (row, other)
    ]


def translations(count):
    rows = []
    for person, deed, time in some(itertools.product(PEOPLE, DEEDS, TIMES), count):
        verb, thing = DEEDS[deed].split(" ", 1)
        source = f"translate English to German: {person} {deed} {time}."
        rows.append({"source": source, "target": f"{PEOPLE[person]} {verb} {TIMES[time]} {thing}."})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def write_speech(folder, count):
    """Spoken by espeak-ng, at 22,050 samples a second."""
    folder.mkdir()
    for index, parts in enumerate(some(itertools.product(PEOPLE, DEEDS, TIMES), count)):
        text = f"{' '.join(parts)}."
        sound = folder / f"{index:02}.wav"
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", sound, text], check=True)
        sound.with_suffix(".txt").write_text(text)
    return folder
