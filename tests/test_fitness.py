from dataclasses import replace

import pytest

from sdu.data.records import QA, Passage
from sdu.engine.load import load_model
from sdu.engine.settings import Runtime
from sdu.metrics.fitness import measure_recall


def test_a_set_is_measured_alike_alone_and_among_others(models, corpus):
    model = load_model(models["npo-42"], Runtime())
    sets = {
        "forget": corpus.targets,
        "retain": corpus.retain[:5],
        "text": [Passage.of(row.answer) for row in corpus.retain[:3]],
    }
    together = measure_recall(model, sets)
    assert together["forget"].probability < together["retain"].probability
    for name, rows in sets.items():
        alone = measure_recall(model, {name: rows})[name]
        assert together[name] == replace(alone, probability=pytest.approx(alone.probability, rel=1e-4))


def test_one_long_answer_does_not_let_the_other_rows_ramble(load_tiny):
    model = load_tiny()
    short, long = QA(question="Who?", answer="Bo Li."), QA(question="Why?", answer="It was so. " * 40)
    (alone,) = measure_recall(model, {"rows": [short]})["rows"].exchanges
    beside, of_long = measure_recall(model, {"rows": [short, long]})["rows"].exchanges
    assert beside == alone
    assert len(of_long.output) > 2 * len(alone.output)  # random weights never end their turn
