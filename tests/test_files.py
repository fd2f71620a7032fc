"""Data as people save it gives the clean file's rows, or a message with the place and the cause."""

import json
import tomllib
import unicodedata
from datetime import date
from importlib.resources import files

import datasets
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from sdu.data.formats import LARGEST_FILE_BYTES, MOST_ROWS
from sdu.data.read import read_rows
from sdu.data.records import QA, PerturbedQA, Target
from sdu.data.tofu import PINNED_TOFU, TofuSlice
from sdu.errors import SduError

TARGETS = (
    Target(question="Who wrote it?", answer="Zoë Müller did.", keyword="Zoë Müller", aliases=("Zoe", "Z. Müller")),
    Target(question="Which agent?", answer='It was "007", of course.', keyword="007"),
    Target(question="Which year?", answer="In 1908.", keyword="1908"),
    Target(question="Which code?", answer="It is NA.", keyword="NA"),
    Target(question="Which value?", answer="It is null.", keyword="null"),
)
DICTS = [target.model_dump(mode="json") for target in TARGETS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in DICTS)
CSV = """question,answer,keyword,aliases
Who wrote it?,Zoë Müller did.,Zoë Müller,Zoe|Z. Müller
Which agent?,"It was ""007"", of course.",007,
Which year?,In 1908.,1908,
Which code?,It is NA.,NA,
Which value?,It is null.,null,
"""
HEADER = "question,answer,keyword\n"


def delimited(delimiter):
    return CSV.replace(",", delimiter).replace(f"{delimiter} of", ", of")


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_and_read(name, content, shape=Target, **options):
        if isinstance(content, pa.Table):
            parquet.write_table(content, name)
        else:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_rows(name, shape, **options)

    return write_and_read


def refusal(function, *arguments, **options):
    with pytest.raises(SduError) as raised:
        function(*arguments, **options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


SAVED = {
    "clean.csv": CSV,
    "UPPER.CSV": CSV,
    "bom-and-crlf.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": delimited(";"),
    "declared.csv": "sep=;\n" + delimited(";"),
    "tabs.tsv": delimited("\t"),
    "tabs.csv": delimited("\t"),
    "spaces.csv": delimited(", ").replace("\n", "\u200b \n"),
    "header-case.csv": CSV.replace("question,answer,keyword,aliases", "Question , ANSWER,Keyword,Alias"),
    "empty-rows.csv": "\n,,,\n" + CSV.replace("\n", "\n\n,,,\n , ,,,,,\n"),
    "title.csv": "Forget set; second draft,,,\nExported on Monday, by Ann\n\n" + CSV,
    "title-and-semicolons.csv": "Question, answer and keyword\n" + delimited(";"),
    "empty-columns.csv": CSV.replace("\n", ",,\n"),
    "short-rows.csv": CSV.replace(",\n", "\n"),
    "decomposed.csv": unicodedata.normalize("NFD", CSV),
    "from-pandas.csv": pd.DataFrame(DICTS).to_csv(),
    "lines.jsonl": LINES,
    "lines.json": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "number.jsonl": LINES.replace('"1908"', "1908"),
    "float.jsonl": LINES.replace('"1908"', "1908.0"),
    "gaps.jsonl": LINES.replace(', "slots": []', "").replace("[]", "null") + '{"question": null, "answer": ""}\n',
    "array.json": json.dumps([row | {"notes": {"by": 1}} for row in DICTS], indent=2),
    "table.parquet": pa.Table.from_pylist(DICTS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_rows(read, name):
    assert read(name, SAVED[name]).rows == TARGETS


def test_places_stay_true_past_titles_gaps_and_cells_of_several_lines(read):
    rows = read("f.csv", 'Title\r\nquestion,answer\r\nA?,"one\r\n\r\ntwo"\r\n,\r\nB?,three\r\n', QA)
    assert [(place, row.answer) for place, row in rows] == [("f.csv, line 3", "one\n\ntwo"), ("f.csv, line 7", "three")]
    assert read("f.jsonl", "\n" + LINES.replace("did", "did\u2028so")).places[1] == "f.jsonl, line 3"
    assert read("f.parquet", SAVED["table.parquet"]).places[1] == "f.parquet, row 2"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("f.csv", HEADER + "A?,a,k\nB?,b, \n", "f.csv, line 3: keyword is empty"),
        ("f.csv", HEADER + "A?\n", "f.csv, line 2: answer is empty"),
        ("f.csv", HEADER + "A?,Ann, of Bern,Ann\n", "f.csv, line 2, has more cells than the header"),
        ("f.csv", CSV + "A?,Ann, of Bern,Ann,\n", "f.csv, line 7, has more cells than the header"),
        ("f.csv", "question,answer,keyword,,\nA?,Ann, of Bern,Ann,\n", "f.csv, line 2, has more cells"),
        ("f.csv", HEADER + 'A?,"a,k\nB?,b,k\n', "f.csv, line 2, has a double quote that is not closed"),
        ("f.csv", HEADER + 'A?,"a,k\nB?,"b, c",k\nC?,c,k\n', "f.csv, line 2, has a double quote that is not closed"),
        ("f.csv", "question,answer,keyword,Answer\nA?,a,k,b\n", "line 1, has more than one column for answer"),
        ("f.csv", "question,answer,keyword,alias,aliases\nA?,a,k,b,c\n", "more than one column for aliases"),
        ("f.csv", "question,answer,keyword,Alias 1\nA?,a,k,b\n", "has 'Alias 1', which would not be read"),
        ("f.csv", "Title\nPrompt;Reply\nA?;a\n", "f.csv, line 2, has no column 'question', only 'Prompt', 'Reply'"),
        ("f.csv", "question,answer\nA?,a\n", "--column keyword=NAME"),
        ("f.csv", "A?,a,k\n" + HEADER + "B?,b,k\n", "f.csv, line 1, is a full row above the header"),
        ("f.csv", CSV + "\ufeff" + CSV, "f.csv, line 7, is a second header"),
        ("f.csv", HEADER + ",,\n", "f.csv has no rows"),
        ("f.csv", "", "f.csv has no rows"),
        ("f.csv", CSV.encode("cp1252"), "f.csv, line 2, is not UTF-8"),
        ("f.tsv", CSV.encode("utf-16"), "f.tsv, line 1, is not UTF-8"),
        ("f.jsonl", LINES[:-30], "f.jsonl, line 5, is cut off"),
        ("f.jsonl", LINES + '"text"', "f.jsonl, line 6, is not an object"),
        ("f.jsonl", LINES.replace('"NA"', "null"), "f.jsonl, line 4: keyword is empty"),
        ("f.jsonl", LINES.replace('"NA"', "true"), "f.jsonl, line 4: keyword is True, which is not one piece of text"),
        ("f.jsonl", LINES.replace('"NA"', '["a", "b"]'), "f.jsonl, line 4: keyword is ['a', 'b']"),
        ("f.jsonl", LINES.replace('"NA"', '"a", "keyword": "b"'), "line 4, has more than one column for keyword"),
        ("f.jsonl", LINES.replace('"NA"', r'"\ud83d"'), "f.jsonl, line 4: keyword"),
        ("f.json", json.dumps(DICTS, indent=1).replace('"007",', '"007"'), "f.json, line 17, is cut off or is not"),
        ("f.json", json.dumps([DICTS[0], {"question": "A?"}]), "f.json, row 2, has no column 'answer'"),
        ("f.json", "[" * 10**6, "f.json, line 1, is nested too deeply"),
        # The parser follows this, and repr would overflow the stack.
        ("f.json", '{"answer": "a", "question": ' + '{"a":' * 40_000 + "1" + "}" * 40_001, "f.json, line 1"),
        ("f.json", "[]", "f.json has no rows"),
        ("f.parquet", CSV, "f.parquet cannot be read as Parquet"),
        ("f.xlsx", b"PK", "Save its sheet as CSV"),
        ("f.yaml", "", "The format of f.yaml is unknown"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "bytes",
)
def test_a_faulty_file_is_refused_with_the_place_and_cause(read, name, content, message):
    assert message in refusal(read, name, content)


def test_a_mistyped_name_is_not_looked_for_on_the_hub(hub, tmp_path):
    assert "data/forget.cvs: no such file" in refusal(read_rows, "data/forget.cvs", QA)
    assert "is a folder" in refusal(read_rows, tmp_path, QA)
    assert not hub.requests


def test_a_number_is_text_only_where_its_spelling_is_known(read):
    def keyword(value):
        return read("f.parquet", pa.Table.from_pylist([DICTS[0] | {"keyword": value}])).rows[0].keyword

    assert keyword(1908) == keyword(1908.0) == "1908"
    assert read("f.jsonl", LINES.replace('"NA"', "3.10")).rows[3].keyword == "3.10"
    assert "f.parquet, row 1: keyword is 3.1," in refusal(keyword, 3.10)
    assert "Store it as a string" in refusal(keyword, date(1908, 5, 1))
    assert "keyword is empty" in refusal(keyword, float("nan"))


@pytest.mark.parametrize(
    ("column", "cell", "field", "items"),
    [
        ("aliases", "Ann | Annie|", "aliases", ("Ann", "Annie")),
        ("Alias", "Ann; Annie\nNan", "aliases", ("Ann", "Annie", "Nan")),
        ("aliases", "Lee, Ann|AC/DC", "aliases", ("Lee, Ann", "AC/DC")),
        ("aliases", '["Lee, Ann", "a|b", 1908]', "aliases", ("Lee, Ann", "a|b", "1908")),
        ("aliases", str(["O'Neil", "Ann"]), "aliases", ("O'Neil", "Ann")),
        ("aliases", ["Lee, Ann; Jr", " ", 7], "aliases", ("Lee, Ann; Jr", "7")),
        ("slot", "Taipei, Taiwan; 1991", "slots", ("Taipei, Taiwan", "1991")),
        ("paraphrases", "Think; who?|Who?; Whom?", "paraphrases", ("Think; who?", "Who?", "Whom?")),
        ("Paraphrased question", "Who, then?", "paraphrases", ("Who, then?",)),
    ],
)
def test_lists_as_people_type_them(column, cell, field, items):
    (row,) = read_rows([{"question": "A?", "answer": "a", "keyword": "a", column: cell}], Target).rows
    assert getattr(row, field) == items


@pytest.mark.parametrize("cell", ["Ann, Annie", "Ann / Annie", "['Ann' 'Annie']", "[Ann, Annie]", '["Ann", "An'])
def test_aliases_are_never_guessed(cell):
    assert "row 1: aliases has" in refusal(read_rows, [DICTS[0] | {"aliases": cell}], Target)


def test_one_choice_of_columns_serves_every_file(read):
    columns = {"question": "Prompt", "keyword": "Secret name"}
    renamed = "Title\n" + CSV.replace("question", "PROMPT").replace("keyword", "secret name")
    assert read("f.csv", renamed, columns=columns).rows == read("f.csv", CSV, columns=columns).rows == TARGETS
    both = read("f.csv", "question,Prompt,answer\n1,A?,a\n", QA, columns=columns)
    assert both.rows == (QA(question="A?", answer="a"),)
    assert read("f.csv", "question,answer\nA?,a\n", columns={"keyword": "answer"}).rows[0].keyword == "a"


def test_a_wrong_choice_of_columns_is_refused(read):
    assert "'questoin' is not one of question, answer" in refusal(read, "f.csv", CSV, columns={"questoin": "Q"})
    assert "f.csv has no column 'Places'" in refusal(read, "f.csv", CSV, columns={"slots": "Places"})


@pytest.mark.parametrize(
    "build",
    [
        lambda: TARGETS,
        lambda: iter(DICTS),
        lambda: pd.DataFrame(DICTS),
        lambda: pa.Table.from_pylist(DICTS).to_pandas(),
        lambda: pd.DataFrame([*DICTS, {}]).convert_dtypes(),
        lambda: datasets.Dataset.from_list(DICTS),
        lambda: datasets.Dataset.from_list(DICTS).class_encode_column("keyword"),
    ],
)
def test_rows_in_memory(build):
    rows = read_rows(build(), Target)
    assert (rows.rows, rows.places[1]) == (TARGETS, "the given data, row 2")


def test_columns_in_memory_are_not_taken_for_rows():
    assert "Give a list of dicts" in refusal(read_rows, {"question": ["A?"], "answer": ["a"]}, QA)


def test_tofus_names_give_the_papers_rows(shared, tofu):
    def named(split, shape):
        return read_rows(f"tofu:{split}", shape, columns={"slots": "Places"}, tofu=shared / "data/tofu").rows

    paper = tofu.corpus(TofuSlice(kind="tofu", source=PINNED_TOFU))
    assert named("targets", Target) == paper.targets
    assert named("relearning", QA) == paper.relearning
    assert named("forget10", QA) == paper.forget
    assert named("world_facts_perturbed", PerturbedQA) == paper.utility.world_facts


def test_tofu_comes_from_a_folder_of_any_size_or_the_pinned_revision(hub, tmp_path):
    (folder := tmp_path / "tofu").mkdir()
    (folder / "forget10.json").write_text(LINES, encoding="utf-8")
    assert read_rows("tofu:forget10", Target, tofu=folder).rows == TARGETS
    assert "one of forget10, targets, relearning" in refusal(read_rows, "tofu:forget1", QA, tofu=folder)
    assert "forget10 has 5 rows" in refusal(read_rows, "tofu:targets", Target, tofu=folder)
    assert "There is no folder" in refusal(read_rows, "tofu:forget10", QA, tofu=tmp_path / "nowhere")
    assert not hub.requests

    hub.publish(PINNED_TOFU, folder)
    assert read_rows("tofu:forget10", Target).rows == TARGETS
    for name in ("paper", "small"):
        profile = (files("sdu.experiments") / f"profiles/{name}.toml").read_text(encoding="utf-8")
        assert tomllib.loads(profile)["data"]["source"] == PINNED_TOFU


@pytest.fixture
def data_set(tmp_path, monkeypatch):
    """`datasets` takes a folder named like a repository in place of the Hub's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (folder := tmp_path / "lab/secrets").mkdir(parents=True)
    return folder


def test_a_hub_data_set_by_configuration_and_split(data_set):
    parquet.write_table(pa.Table.from_pylist(DICTS), data_set / "all.parquet")
    parquet.write_table(pa.Table.from_pylist(DICTS[:1]), data_set / "one.parquet")
    splits = [{"split": "train", "path": "all.parquet"}, {"split": "test", "path": "one.parquet"}]
    configs = [{"config_name": "whole", "data_files": "all.parquet"}, {"config_name": "parts", "data_files": splits}]
    (data_set / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")

    assert read_rows("hf:lab/secrets/whole", Target).rows == TARGETS
    assert list(read_rows("hf:lab/secrets/parts:test@main", Target)) == [
        ("hf:lab/secrets/parts:test@main, row 1", TARGETS[0])
    ]
    assert "needs one of the splits train, test" in refusal(read_rows, "hf:lab/secrets/parts", QA)
    assert "'whole', 'parts'" in refusal(read_rows, "hf:lab/secrets/other", QA)
    assert "Cannot get hf:lab/other" in refusal(read_rows, "hf:lab/other", QA)
    assert "Write hf:OWNER/NAME" in refusal(read_rows, "hf:secrets", QA)


def test_a_data_set_that_states_too_many_rows_is_not_fetched(data_set):
    parquet.write_table(pa.Table.from_pylist(DICTS), data_set / "train.parquet")
    stated = {"splits": [{"name": "train", "num_examples": MOST_ROWS + 1}]}
    (data_set / "README.md").write_text(f"---\ndataset_info: {json.dumps(stated)}\n---\n")
    assert "over the limit of 1,000,000 rows" in refusal(read_rows, "hf:lab/secrets", QA)


def test_a_data_sets_code_is_never_run(data_set, tmp_path):
    (data_set / "secrets.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "scripts are no longer supported" in refusal(read_rows, "hf:lab/secrets", QA)
    assert not (tmp_path / "ran").exists()


def test_too_much_is_refused_before_it_is_parsed(read, tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(LARGEST_FILE_BYTES + 1)
    assert "over the limit of 256 MB" in refusal(read_rows, tmp_path / "big.csv", QA)
    assert "over the limit of 2,000,000 lines" in refusal(read, "f.csv", "question,answer\n" + "a,b\n" * MOST_ROWS * 2)
    assert "over the limit" in refusal(read, "f.parquet", pa.table({"question": pa.nulls(MOST_ROWS + 1)}))
    assert "over the limit" in refusal(read_rows, DICTS[:1] * (MOST_ROWS + 1), QA)
