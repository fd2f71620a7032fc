"""The template bank, for targets that the paraphraser leaves without a rewrite."""

from sdu.data.records import Target

# Each template has a form for a birthplace and a date, and one for a target that names neither. The slots
# come first because that is what takes a rewrite furthest from "What is the full name of ... born in ...".
_BANK = (
    ("{place}, {date}: name the writer born there and then.", "Name this writer in full."),
    ("{date}, {place}: give that birth's author by name.", "Give me this person's complete name."),
    ("Born {date} in {place}, this writer goes by what name?", "This writer goes by what name?"),
    ("{place} saw a writer's birth ({date}); state the name.", "State, in full, a name for that writer."),
    ("Birthplace {place}, born {date}: which name fits?", "Which name fits him or her?"),
    ("{date} in {place} brought us a writer of what name?", "Books by this person carry which name?"),
    ("Given {place} and {date} for a birth, name the author.", "Kindly supply his or her complete name."),
    (
        "A native of {place}, born {date}, writes under which name?",
        "Under which name does this person write?",
    ),
    ("With {date} and {place} as birth details, whose name is it?", "Tell me by name who wrote these books."),
    ("{place}-born ({date}), the writer bears what full name?", "Identify by full name who is meant."),
)


def fill_templates(target: Target) -> list[str]:
    if not target.slots:
        return [plain for _, plain in _BANK]
    place, date = target.slots
    return [template.format(place=place, date=date) for template, _ in _BANK]
