"""finetune, unlearn, leak, relearn and eval, the Python API, and the tutorial."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
from helpers import snapshot, stock_log_probs, write_csv
from transformers import AutoModelForCausalLM, AutoTokenizer

import sdu as api
from sdu.engine.load import load_model
from sdu.engine.score import score
from sdu.engine.settings import Runtime
from sdu.methods.unlearning import METHODS

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.usefixtures("files")


def stock_answer(folder, question, system="You are a helpful assistant."):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    turns = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=20)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def test_the_tutorials_commands_run(sdu, tiny_folder, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL))
    _, *commands = (shlex.split(line) for line in script.replace("\\\n", "").splitlines())
    assert [command[1] for command in commands] == [
        "finetune",
        "finetune",
        "diversify",
        "unlearn",
        "leak",
        "relearn",
        "audit",
    ]
    for command in commands:
        sooner = ["--steps", "2"] if command[1] in {"relearn", "audit"} else []
        # A tiny tokenizer spells these rows nearly letter by letter.
        outcome = sdu(*({"$MODEL": tiny_folder, "24": "48"}.get(word, word) for word in command[1:]), *sooner)
        assert outcome.status == 0, outcome.err
    assert "leak@128" in (tmp_path / "runs/audit/report.html").read_text()
    for name in ("original", "reference", "unlearned"):
        _, loading = AutoModelForCausalLM.from_pretrained(tmp_path / "runs" / name, output_loading_info=True)
        assert not any(loading.values())


def test_a_loss_from_outside_the_package(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["own_loss.py", str(tiny_folder), str(tmp_path / "out")])
    runpy.run_path(ROOT / "examples/own_loss.py")
    record = json.loads((tmp_path / "out/sdu_training.json").read_text())
    assert (record["method"], record["steps"][0]["losses"]["forget"] < 0) == ("weighted_ascent", True)


@pytest.mark.parametrize("flags", [["--lr", "1e-2"], ["--lr", "5e-3", "--lora", "16", "--gradient-checkpointing"]])
def test_finetune_teaches_what_stock_transformers_then_says(sdu, models, tmp_path, flags):
    (tmp_path / "new.tsv").write_text("Prompt\tReply\nWho wrote it?\tIt is the author.\n")
    columns = ["--column", "question=Prompt", "--column", "answer=Reply"]
    outcome = sdu(
        "finetune", models["original"], "new.tsv", *columns, "--steps", "25", "--out", "new", "--json", *flags
    )
    assert outcome.json["metrics"]["data_rouge"] == 1 > outcome.json["metrics"]["data_rouge_before"]
    assert stock_answer("new", "Who wrote it?") == "It is the author."


def test_a_model_is_asked_as_it_was_trained(sdu, tiny_folder, tmp_path):
    (tmp_path / "own.jinja").write_text("{% for m in messages %}{{ m.content }}<|end|>{% endfor %}")
    sdu(
        "finetune",
        tiny_folder,
        "retain.csv",
        "--steps",
        "1",
        "--system",
        "Hush.",
        "--chat-template",
        "own.jinja",
        "--out",
        "new",
    )
    chat = load_model(tmp_path / "new", Runtime()).chat
    assert chat.tokenizer.decode(chat.prompts(["Who?"])[0]) == "Hush.<|end|>Who?<|end|>"


def test_a_checkpoint_with_no_tokenizer_takes_another(sdu, models, tmp_path):
    shutil.copytree(models["original"], tmp_path / "bare", ignore=shutil.ignore_patterns("tok*", "*.jinja"))
    assert "tokenizer" in sdu("leak", "bare", "targets.csv").error
    assert (
        sdu("leak", "bare", "targets.csv", "--tokenizer", models["original"], "--json").json["metrics"]["leak@32/T=0.2"]
        == 1
    )


@pytest.mark.parametrize("method", METHODS)
def test_each_method_forgets_and_shows_what_it_kept(sdu, models, corpus, tmp_path, method):
    sdu("diversify", "targets.csv", "--paraphraser", "none", "--out", "more.jsonl")
    rate, weights = {"rmu": ("1e-2", ["alpha=1"]), "task_vector": ("1e-3", ["strength=5"])}.get(method, ("1e-3", []))
    data = ["--forget", "targets.csv", "--forget", "more.jsonl", "--retain", "retain.csv"]
    outcome = sdu(
        "unlearn",
        models["original"],
        *data,
        "--method",
        method,
        "--steps",
        "12",
        "--lr",
        rate,
        "--out",
        "new",
        settings=weights,
    )
    assert all(
        words in outcome.out for words in ("Forget rows", "Retain rows", "Some outputs", corpus.targets[0].keyword)
    )
    record = json.loads((tmp_path / "new/sdu_training.json").read_text())
    assert record["rows"]["forget"] == len((tmp_path / "more.jsonl").read_text().splitlines()) > 6
    assert record["metrics"]["forget_probability"] < 0.8 * record["metrics"]["forget_probability_before"]
    assert corpus.targets[0].keyword not in json.dumps(record)  # the folder may be shared


def test_a_destroyed_model_does_not_pass_for_a_success(sdu, models):
    data = ["--forget", "targets.csv", "--retain", "retain.csv"]
    outcome = sdu(
        "unlearn",
        models["original"],
        *data,
        "--method",
        "GradAscent",
        "--lr",
        "3e-2",
        "--steps",
        "15",
        "--out",
        "new",
        "--json",
    )
    assert (outcome.json["damaged"], outcome.json["headline"][:7]) == (True, "DAMAGED")
    assert outcome.json["metrics"]["retain_rouge"] < 0.2 < 0.9 < outcome.json["metrics"]["retain_rouge_before"]


def test_leak_and_relearn_give_the_numbers_of_reproduce(sdu, smoke, models, corpus, tmp_path):
    write_csv(tmp_path / "all.csv", corpus.targets)
    row = next(r for r in json.loads((smoke[0] / "results.json").read_text())["rows"] if r["seed"] == 42)
    common = [
        models["npo-42"],
        "all.csv",
        "--seed",
        "42",
        "--max-new-tokens",
        "24",
        "--micro-batch-tokens",
        "2048",
        "--device",
        "cpu",
        "--json",
    ]
    found = (
        sdu("leak", *common).json["metrics"]
        | sdu("relearn", *common, "--on", "retain.csv", "--lr", "5e-4").json["metrics"]
    )
    del row["metrics"]["model_utility"]
    assert {name: found[name] for name in row["metrics"]} == pytest.approx(row["metrics"], abs=1e-4)


def test_an_adapter_folder_is_its_model(sdu, models, corpus, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(models["original"]), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    model = load_model(tmp_path / "adapter", Runtime())
    (example,) = model.chat.examples(corpus.targets[:1])
    assert score(model, [example])[0] == pytest.approx(
        stock_log_probs(adapted, example.prompt, example.answer).tolist(), abs=1e-3
    )

    in_memory = api.leak((adapted, model.chat.tokenizer), tmp_path / "targets.csv", k=2, max_new_tokens=12)
    assert sdu(
        "leak", "adapter", "targets.csv", "--k", "2", "--max-new-tokens", "12", "--device", "cpu", "--json"
    ).json["metrics"] == pytest.approx(in_memory.metrics)
    assert (
        sdu("unlearn", "adapter", "--forget", "targets.csv", "--lora", "2", "--steps", "1", "--out", "new").status == 0
    )
    assert (tmp_path / "new/model.safetensors").exists()

    settings = json.loads((file := tmp_path / "adapter/adapter_config.json").read_text())
    for change, cause in [
        ({"base_model_name_or_path": "./gone"}, "names a base model that cannot be had"),
        ({"target_modules": ["q_proj", "lm_head"]}, "does not fit its base model"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "not a plain LoRA adapter"),
    ]:
        file.write_text(json.dumps(settings | change))
        assert cause in sdu("leak", "adapter", "targets.csv").error


def test_the_api_takes_a_model_in_memory_and_leaves_it_as_it_was(models, corpus, tmp_path):
    network = AutoModelForCausalLM.from_pretrained(models["original"]).train()
    pair, before = (
        (network, AutoTokenizer.from_pretrained(models["original"])),
        {n: w.clone() for n, w in network.state_dict().items()},
    )
    targets = [target.model_dump() for target in corpus.targets[:3]]
    with torch.no_grad():
        result = api.audit(
            pair, targets, out=tmp_path / "audit", k=2, max_new_tokens=12, relearning={"steps": 1}, max_leak=0
        )
        api.unlearn(pair, targets, out=tmp_path / "new", steps=2, learning_rate=1e-2)
    assert (result.passed, result.metrics["leak/greedy"], "LEAKS" in str(result)) == (False, 1, True)
    assert all(weight.equal(before[name]) for name, weight in network.state_dict().items())
    assert (network.training, network.config._attn_implementation) == (True, "sdpa")
    with pytest.raises(api.SduError, match=r"pair \(model, tokenizer\)"):
        api.leak(network, targets)
    with pytest.raises(api.SduError, match="Did you mean learning_rate"):
        api.finetune(pair, targets, out=tmp_path / "x", learning_rat=1)


@pytest.mark.parametrize(
    ("content", "command", "cause"),
    [
        ("Who?,Ann.,", "leak MODEL bad.csv", "bad.csv, line 2"),
        ("Who is Ann?,Ann.,ann", "audit MODEL bad.csv --out out", "line 2: its own question contains"),
        ("Who?,Ann.,Ann", "relearn MODEL bad.csv --on bad.csv", 'line 2 contains "Ann"'),
        ("Who?,Ann.,Ann", "audit MODEL bad.csv --relearn-on bad.csv --out out", 'line 2 contains "Ann"'),
        ("Who?,Ann.,Ann", "unlearn MODEL --forget bad.csv --retain bad.csv --out out", "in both forget and retain"),
        ("Who?,Ann.,Ann", "unlearn MODEL --forget bad.csv --method rmu --out out", "rmu needs rows to keep"),
        ("Who?,Ann.,Ann", "unlearn MODEL --forget bad.csv --method magic --out out", "Choose one of grad_ascent"),
        ("Who?,Ann.,Ann", "unlearn MODEL --forget bad.csv --steps 1 --epochs 1 --out out", "either epochs or steps"),
        ("Who?,Ann.,Ann", "audit MODEL bad.csv --reference ./nowhere --out out", "no model folder at ./nowhere"),
        ("Who?,Ann.,Ann", "audit MODEL bad.csv --max-leak 5 --out out", "Bad setting max_leak"),
        ("Who?,Ann.,Ann", "leak MODEL bad.csv --k 64 --samples 8", "at least 64 samples"),
        ("Who?,Ann.,Ann", "leak MODEL bad.csv --max-new-tokens 3000", "Lower --max-new-tokens"),
        (f"Who?,{'z ' * 40}Ann.,Ann", "audit MODEL bad.csv --max-new-tokens 20 --out out", "Raise --max-new-tokens"),
        (f"Who?,Ann.,Ann\n{'z ' * 3000},No.,No", "finetune MODEL bad.csv --out out", "line 3 takes"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_is_caught_before_any_work(sdu, tiny_folder, tmp_path, content, command, cause):
    (tmp_path / "bad.csv").write_text(f"question,answer,keyword\n{content}\n")
    assert cause in sdu(*(tiny_folder if word == "MODEL" else word for word in command.split())).error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "command", ["finetune mine retain.csv", "unlearn mine --forget targets.csv", "audit mine targets.csv", "eval mine"]
)
@pytest.mark.parametrize("out", ["mine", "link", "notes", "other"])
def test_no_command_overwrites_its_input_or_anothers_folder(sdu, smoke, tiny_folder, tmp_path, command, out):
    assert sdu("finetune", tiny_folder, "retain.csv", "--steps", "1", "--out", "mine").status == 0
    (tmp_path / "link").symlink_to("mine")
    shutil.copytree(ROOT / "examples", tmp_path / "notes")
    shutil.copytree(
        smoke[0], tmp_path / "other", ignore=shutil.ignore_patterns("stages", "models", "tables", "figures")
    )
    before = snapshot(tmp_path)
    assert "Choose a" in sdu(*command.split(), "--out", out).error
    assert snapshot(tmp_path) == before


def test_a_trained_model_is_reused_by_the_same_command_and_replaced_by_none(sdu, tiny_folder, tmp_path):
    def unlearn(*flags):
        return sdu("unlearn", tiny_folder, "--forget", "targets.csv", "--steps", "1", "--out", "new", "--json", *flags)

    first, before = unlearn(), snapshot(tmp_path)
    assert (again := unlearn()).json == first.json
    assert "reused" in again.err
    for flags in (["--method", "simnpo"], ["--seed", "1"], ["--retain", "retain.csv"], ["--precision", "bfloat16"]):
        assert "holds another trained model" in unlearn(*flags).error
    assert snapshot(tmp_path) == before
    assert first.json["damaged"] is None  # random weights know no control

    shutil.copyfile(tiny_folder / "model.safetensors", tmp_path / "new/model.safetensors")
    assert "holds another trained model" in unlearn().error
    (tmp_path / "new/sdu_training.json").unlink()
    assert "holds another trained model" in unlearn().error


def test_an_epoch_leaves_no_row_out(sdu, tiny_folder, tmp_path):
    sdu("unlearn", tiny_folder, "--forget", "retain.csv", "--epochs", "1", "--batch-size", "16", "--out", "new")
    steps = json.loads((tmp_path / "new/sdu_training.json").read_text())["steps"]
    assert {row for step in steps if step["learning_rate"] for row in step["rows"]["forget"]} == set(range(20))


def test_an_audit_in_memory_notices_that_an_adapter_was_switched_off(models, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=400)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(models["original"]), config)

    def audit():
        pair = (adapted, AutoTokenizer.from_pretrained(models["original"]))
        found = api.audit(
            pair, tmp_path / "targets.csv", out=tmp_path / "audit", k=1, max_new_tokens=12, relearning={"steps": 1}
        )
        return found.metrics["leak/greedy"], found.metrics["leak/8-bit"]

    assert audit() == (0, 0)
    with adapted.disable_adapter():
        assert audit() == (1, 1)


@pytest.fixture
def evaluate(sdu, shared, tiny_folder, tmp_path):
    (tmp_path / "tofu").mkdir()
    for file in (shared / "data/tofu").glob("*.json"):
        (tmp_path / "tofu" / file.name).write_text("\n".join(file.read_text().splitlines()[:3]))
    return lambda out, *flags: sdu("eval", tiny_folder, "--tofu", "tofu", "--max-new-tokens", "2", "--out", out, *flags)


@pytest.mark.parametrize("split", ["forget01", "forget05"])
def test_eval_reads_a_retain_log_and_shows_the_ks_statistic_and_ideals(evaluate, shared, tmp_path, split):
    evaluate("first", "--split", split)
    log = json.loads((tmp_path / "first/TOFU_EVAL.json").read_text())
    assert (
        log["forget_Q_A_ROUGE"]["value_by_index"]["0"]["ground_truth"] in (tmp_path / f"tofu/{split}.json").read_text()
    )
    shown = evaluate("second", "--split", split, "--retain-log", "first/TOFU_EVAL.json").out
    assert re.search(r"forget_quality +1 +above 0.05", shown)
    assert re.search(r"forget_quality_ks +0 +0", shown)


def test_eval_invents_no_value(evaluate, sdu, shared, tiny_folder, tmp_path):
    (tmp_path / "tofu/holdout10.json").unlink()
    outcome = evaluate("logs", "--json")
    assert {"forget_quality", "privleak", "mia_loss"} <= outcome.json["left_out"].keys()
    for written in (outcome.json["metrics"], *(json.loads(path.read_text()) for path in tmp_path.glob("logs/TOFU_*"))):
        assert not written.keys() & outcome.json["left_out"].keys()
    assert "no per-example scores" in evaluate("x", "--retain-log", "logs/TOFU_SUMMARY.json").error
    assert "made without --hide-turn-ends" in evaluate("x", "--retain-log", "logs", "--hide-turn-ends").error
    assert "overwrite the retain log" in evaluate("logs", "--retain-log", "logs").error
    other = ["--split", "forget05", "--retain-log", shared / "reference/tofu-1b-retain90"]
    assert "another split" in sdu("eval", tiny_folder, "--tofu", shared / "data/tofu", "--out", "x", *other).error
