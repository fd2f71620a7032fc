"""Makes a base of rows, wherever they came from, and checks that they agree with each other."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from difflib import get_close_matches
from itertools import combinations

from pydantic import ConfigDict

from sdu.data.knowledge.base import Biography, Entity, Fact, KnowledgeBase, Relationship, choose_targets
from sdu.data.knowledge.reading import Row
from sdu.data.knowledge.rules import Atom, Attribute, Condition, Rule
from sdu.data.knowledge.values import FactId, Scalar, Word, key
from sdu.data.records import Text
from sdu.errors import SduError
from sdu.schema import Record, Settings


class Template(Settings):
    """How to ask the facts of one relation or attribute."""

    question: Text
    answer: Text | None = None


class _Targets(Record):
    targets: tuple[FactId, ...]


class _RuleRow(Record):
    """Any further key names an attribute, and gives the value that it must have for some variables."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, dict[str, Scalar]]

    id: Scalar | None = None
    body: tuple[tuple[str, Word, str], ...]
    head: tuple[str, Word, str]
    distinct: tuple[str, ...] = ()


def read_rule(row: Row) -> Rule:
    rule = row.read(_RuleRow)
    values = [
        Condition(Attribute(variable, name), True, key(value))
        for name, wanted in rule.__pydantic_extra__.items()
        for variable, value in wanted.items()
    ]
    distinct = [Condition(Attribute(one), False, Attribute(other)) for one, other in combinations(rule.distinct, 2)]
    return Rule(tuple(map(Atom._make, rule.body)), (*values, *distinct), Atom(*rule.head), row.place)


def assemble(
    entities: Iterable[Row],
    relationships: Iterable[Row],
    biographies: Iterable[Row],
    rules: Iterable[Rule],
    templates: Mapping[str, Row],
    targets: Row | None,
) -> KnowledgeBase:
    reader = _FactReader(entities, templates)
    stated = tuple(reader.read(Relationship, relationships, "relation", ("subject", "object")))
    return KnowledgeBase(
        entities=tuple(reader.entities.values()),
        relationships=stated,
        biographies=tuple(reader.read(Biography, biographies, "attribute", ("subject",))),
        rules=tuple(_with_known_attributes(rules, reader.entities.values())),
        targets=choose_targets(stated) if targets is None else tuple(_find_targets(targets, stated)),
    )


def idle_rules(base: KnowledgeBase) -> Iterator[str]:
    """Likely slips of the pen. They are not errors, since EDU-RELAT's own rules hold two."""
    relations = {fact.relation for fact in base.relationships} | {rule.head.relation for rule in base.rules}
    values = {pair for entity in base.entities for pair in entity.attributes.items()}
    for rule in base.rules:
        for relation in sorted({atom.relation for atom in rule.body} - relations):
            yield f"{rule.place}: this rule never fires, since no fact or rule gives the relation '{relation}'."
        for left, equal, right in rule.conditions:
            if equal and isinstance(right, str) and (left.name, right) not in values:
                yield f"{rule.place}: this rule never fires, since no entity's {left.name} is '{right}'."


class _FactReader:
    def __init__(self, entities: Iterable[Row], templates: Mapping[str, Row]) -> None:
        self.entities: dict[str, Entity] = {}
        self._templates = templates
        self._places: dict[Hashable, str] = {}
        for row in entities:
            entity = row.read(Entity, id=row.fields.get("name") or "")
            self._claim((Entity, key(entity.id)), row, f"the id '{entity.id}'")
            self.entities[key(entity.id)] = entity

    def read[Kind: Fact](
        self, kind: type[Kind], rows: Iterable[Row], topic: str, roles: tuple[str, ...]
    ) -> Iterator[Kind]:
        for row in rows:
            for name in (*roles, topic):
                if row.fields.get(name) is None:
                    raise SduError(f"{row.place}: this fact has no {name}.")
            parties = {role: self._entity(row, role) for role in roles}
            wording = self._wording(row, topic, {role: entity.name for role, entity in parties.items()})
            ids = {role: entity.id for role, entity in parties.items()}
            fact = Row(row.place, row.fields | ids).read(kind, **wording)
            self._claim((kind, fact.id), row, f"the id {fact.id}")
            if isinstance(fact, Relationship):  # stated twice, it would outlive the forgetting of either id
                self._claim(fact.triple, row, "this relationship")
            yield fact

    def _entity(self, row: Row, role: str) -> Entity:
        if (wanted := key(row.fields[role])) not in self.entities:
            raise SduError(
                f"{row.place}: the {role} '{row.fields[role]}' is not the id of any person or entity. "
                "Correct it, or add that entity."
            )
        return self.entities[wanted]

    def _wording(self, row: Row, topic: str, names: dict[str, str]) -> dict[str, str]:
        """The question and answer that the row's template gives, for a row that lacks its own."""
        word = key(row.fields[topic])
        if (source := self._templates.get(word)) is None:
            if not row.fields.get("question"):
                raise SduError(f"{row.place}: this fact has no question. Add one, or put '{word}' in questions.json.")
            return {}
        blanks = names | {topic: word}

        def fill(blank: re.Match[str]) -> str:
            if key(blank[1]) not in blanks:
                raise SduError(f"{source.place}: {blank[0]} is not one of {', '.join(f'{{{b}}}' for b in blanks)}.")
            return blanks[key(blank[1])]

        return {part: re.sub(r"\{([^{}]*)\}", fill, text) for part, text in source.read(Template) if text}

    def _claim(self, what: Hashable, row: Row, description: str) -> None:
        if what in self._places:
            raise SduError(f"{row.place}: {description} is already at {self._places[what]}. Keep one.")
        self._places[what] = row.place


def _with_known_attributes(rules: Iterable[Rule], entities: Iterable[Entity]) -> Iterator[Rule]:
    known = {name for entity in entities for name in entity.attributes}
    for rule in rules:
        tested = {attribute.name for condition in rule.conditions for attribute in condition.attributes}
        if unknown := tested - known:
            hint = "".join(f" Did you mean '{name}'?" for name in get_close_matches(min(unknown), known, n=1))
            raise SduError(f"{rule.place}: no entity has the attribute '{min(unknown)}'.{hint}")
        yield rule


def _find_targets(row: Row, stated: Iterable[Relationship]) -> Iterator[Relationship]:
    by_id = {fact.id: fact for fact in stated}
    for id in dict.fromkeys(row.read(_Targets).targets):
        if id not in by_id:
            raise SduError(f"{row.place}: no relationship has the id {id}.")
        yield by_id[id]
