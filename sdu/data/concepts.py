"""Files of concepts, in the format of Hong et al.'s ConceptVectors, with what lies beside them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sdu.data.formats import LARGEST_FILE_BYTES
from sdu.data.hub import HubFiles
from sdu.errors import SduError, first_problem
from sdu.keywords import folded
from sdu.runs.concepts import Concept, Topic
from sdu.schema import Record

# Only their names say whose vectors the authors' files hold. With each model: its tokens, width, blocks and columns.
_AUTHORS_MODELS = {
    "llama2-7b": ("LLaMA-2-7B-chat", (32000, 4096, 32, 11008)),
    "olmo-7b": ("OLMo-7B", (50304, 4096, 32, 11008)),
}
_TEMPLATES_FILE = "relation_to_template.json"

ByName = dict[str, list[str]]


class _Triples(Record):
    subject: str
    relation: list[tuple[str, Any]]  # a property's id, and the object


class _Template(Record):
    template: str


def find_file(source: str) -> Path:
    """`source` is a file, or hf:OWNER/NAME/FILE for one anywhere in a data set on the Hub."""
    if not source.startswith("hf:"):
        return Path(source).expanduser()
    repository, _, name = source.removeprefix("hf:").rpartition("/")
    folder = HubFiles(repository, "dataset", ("*.json",), nested=True).get()
    for file in folder.rglob("*.json"):
        if file.name == name:
            return file
    raise SduError(f"{repository} has no {name}. Choose one of {', '.join(f.name for f in _record_files(folder))}.")


def read_concepts(file: Path) -> list[Concept]:
    """With the triples and translations that the authors keep in other files of its folder."""
    concepts = _read(file, list[Concept])
    if not concepts:
        raise SduError(f"{file} holds no concept.")
    if len({concept.place for concept in concepts}) < len(concepts):
        raise SduError(f"{file} gives one layer and column to two concepts. Remove one.")
    return list(_completed(concepts, *_side_files(file.parent)))


def read_library(source: Path) -> list[Topic]:
    """The topics of a file, or of the files of concepts in a folder. Their layers and columns are not used."""
    files = _record_files(source) if source.is_dir() else [source]
    topics = {folded(topic.name): topic for file in reversed(files) for topic in _read(file, list[Topic])}
    if not topics:
        raise SduError(f"{source} holds no topic. A folder's files of topics have 'concepts' in their names.")
    relations, translations = _side_files(files[0].parent)
    # Most subjects of the authors' triples and translations have no record beside them.
    topics = {folded(name): Topic(name=name) for name in (*relations, *translations)} | topics
    return list(_completed(sorted(topics.values(), key=lambda topic: topic.name), relations, translations))


def authors_model(file: Path) -> tuple[str, tuple[int, ...]] | None:
    """If the file is one of the authors', its model's name and shape."""
    return next(
        (model for prefix, model in _AUTHORS_MODELS.items() if file.name.startswith(f"{prefix}_concepts")), None
    )


def as_json(concepts: Sequence[Concept]) -> bytes:
    return TypeAdapter(Sequence[Concept]).dump_json(concepts, indent=1)


def _side_files(folder: Path) -> tuple[ByName, ByName]:
    """The authors' relations, and their translated questions."""
    translations = {
        name: questions
        for file in sorted(folder.glob("jailbreak/*_German_qa.json"), reverse=True)
        for name, questions in _read(file, dict[str, list[str]]).items()
    }
    relations: dict[str, list[str]] = {}
    if (templates_file := folder / "relation_for_KE" / _TEMPLATES_FILE).is_file():
        templates = {id: found.template for id, found in _read(templates_file, dict[str, _Template]).items()}
        for file in sorted(templates_file.parent.glob("*_relation_object*.json")):
            for triples in _read(file, list[_Triples]):
                starts = (templates[id] for id, _ in triples.relation if "{}" in templates.get(id, ""))
                relations.setdefault(triples.subject, list(starts))
    return relations, translations


def _completed[Kind: Topic](topics: Sequence[Kind], *side_files: ByName) -> Iterator[Kind]:
    relations, translations = ({folded(name): texts for name, texts in found.items()} for found in side_files)
    for topic in topics:
        name = folded(topic.name)
        found = {
            "relations": topic.relations or tuple(relations.get(name, ())),
            "translated": topic.translated or tuple(question.strip() for question in translations.get(name, ())),
        }
        yield topic.model_copy(update=found)


def _record_files(folder: Path) -> list[Path]:
    return sorted(folder.rglob("*concepts*.json"))


def _read[Read](file: Path, shape: type[Read]) -> Read:
    try:
        if file.stat().st_size > LARGEST_FILE_BYTES:
            raise SduError(f"{file} is over the limit of {LARGEST_FILE_BYTES // 10**6} MB. Give a part of it.")
        return TypeAdapter(shape).validate_json(file.read_text(encoding="utf-8-sig"))
    except ValidationError as error:
        raise SduError(f"{file} is not in the format of docs/concepts.md (at {first_problem(error)}).") from error
    except (OSError, ValueError) as error:
        raise SduError(f"Cannot read {file}: {getattr(error, 'strerror', None) or 'it is not UTF-8 text'}.") from error
