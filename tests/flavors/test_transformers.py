import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import mlflow_conformal as mc

pytestmark = pytest.mark.flavors
NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PINS = {"pip_requirements": ["torch", "transformers"]}
RNG = np.random.default_rng(0)
WORDS = ["good", "bad", "dull", "film", "not", "very", "fine", "plot", "awful", "moving"]
TEXTS = [" ".join(RNG.choice(WORDS, RNG.integers(5, 12))) for _ in range(120)]
X = pd.DataFrame({"review": TEXTS})


def truth(pipeline, *texts, **options):
    """The network's own probabilities, and class codes that are drawn from them."""
    tokens = pipeline.tokenizer(*texts, padding=True, return_tensors="pt", **options)
    with torch.no_grad():
        P = pipeline.model(**tokens).logits.double().softmax(1)
    return P.numpy(), torch.multinomial(P, 1, generator=torch.manual_seed(0)).ravel().numpy()


@pytest.fixture(scope="module")
def sentiment():
    return transformers.pipeline("text-classification", NAME)


@pytest.fixture
def tiny():
    """An untrained RoBERTa with three classes, whose tokenizer knows no limit of length."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, model_max_length=10**30)
    config = transformers.RobertaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=41,
        pad_token_id=0,
        initializer_range=0.4,
        id2label={0: "sport", 1: "arts", 2: "politics"},
    )
    model = transformers.RobertaForSequenceClassification(config).eval()
    return transformers.pipeline("text-classification", model, tokenizer=tokenizer)


def test_distilbert_by_uri(sentiment, logged, whole_life):
    P, codes = truth(sentiment, TEXTS)
    uri = logged("transformers", sentiment, **PINS)
    whole_life(mc.ConformalClassifier(uri), X, np.array(["negative", "positive"])[codes], P)


def test_a_pipeline_in_training_mode_on_a_list_of_texts(tiny, whole_life):
    P, y = truth(tiny, TEXTS)
    tiny.model.train()
    pins = whole_life(mc.ConformalClassifier(tiny), np.array(TEXTS, object), y, P)
    assert {"torch", "transformers"} <= {pin.partition("==")[0] for pin in pins}
    assert tiny.model.training


def test_from_the_command_line(tiny, logged, by_command):
    P, codes = truth(tiny, TEXTS)
    labels = np.array(["sport", "arts", "politics"])
    classifier = by_command(
        logged("transformers", tiny, input_example=TEXTS[:2], **PINS), X, labels[codes]
    )
    assert classifier.classes_.tolist() == labels.tolist()
    assert classifier.predict_proba(X) == pytest.approx(P, abs=1e-4)


@pytest.mark.parametrize(("name", "limit"), [("sentiment", 512), ("tiny", 40)])
def test_long_texts_are_cut(name, limit, request):
    pipeline, texts = request.getfixturevalue(name), [" ".join(TEXTS), ""]
    classifier = mc.ConformalClassifier(pipeline).calibrate(TEXTS, truth(pipeline, TEXTS)[1])
    expected = truth(pipeline, texts, truncation=True, max_length=limit)[0]
    assert classifier.predict_proba(texts) == pytest.approx(expected, abs=1e-4)


def test_a_logged_configuration_holds(tiny, logged):
    P, y = truth(tiny, TEXTS, truncation=True, max_length=6)
    uri = logged("transformers", tiny, model_config={"max_length": 6, "top_k": 1}, **PINS)
    classifier = mc.ConformalClassifier(uri).calibrate(X, y)
    assert classifier.predict_proba(X) == pytest.approx(P, abs=1e-4)


def test_pairs_on_several_threads(tiny):
    pairs = pd.DataFrame({"text_pair": TEXTS[::-1], "id": "A", "text": TEXTS})
    P, y = truth(tiny, TEXTS, TEXTS[::-1])
    classifier = mc.ConformalClassifier(tiny).calibrate(pairs, y)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(classifier.predict_proba, [pairs] * 8):
            assert found == pytest.approx(P, abs=1e-4)


def test_a_bare_model_on_tokens(tiny):
    P, y = truth(tiny, TEXTS)
    tokens = tiny.tokenizer(TEXTS, padding=True, return_tensors="pt")
    classifier = mc.ConformalClassifier(tiny.model).calibrate(tokens, y)
    assert classifier.predict_proba(tokens) == pytest.approx(P, abs=1e-4)


def test_bad_input(tiny):
    y = truth(tiny, TEXTS)[1]
    with pytest.raises(mc.ConformalError, match="one column of text"):
        mc.ConformalClassifier(tiny).calibrate(X.assign(title="A"), y)
    with pytest.raises(
        mc.ConformalError, match="missing or no string in 1 row, first at position 1"
    ):
        mc.ConformalClassifier(tiny).calibrate(X, y).predict({"review": ["good", None]})


def test_the_example(store, monkeypatch, capsys, sentiment):
    X.assign(label=truth(sentiment, TEXTS)[1]).to_csv("reviews.csv", index=False)
    monkeypatch.setattr(sys, "argv", ["text_sets.py", "reviews.csv"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "text_sets.py"))
    assert "['POSITIVE']" in capsys.readouterr().out
