"""A text classifier served with sets: one label where it is sure, and both where it is not.

Needs torch and transformers. Model: DistilBERT (Sanh et al. 2019), fine-tuned by Hugging Face on
SST-2 (Socher et al. 2013).
"""

import argparse

import mlflow
import pandas as pd
from sklearn.model_selection import train_test_split
from transformers import pipeline

import mlflow_conformal as mc

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="a CSV file of texts and their labels, 0 (negative) or 1")
parser.add_argument("--confidence", type=float, default=0.95)
args = parser.parse_args()
table = pd.read_csv(args.data).set_axis(["text", "label"], axis=1)
labels = table["label"].map({0: "NEGATIVE", 1: "POSITIVE"})
X_cal, X_test, y_cal, y_test = train_test_split(
    table[["text"]], labels, test_size=0.5, random_state=0
)

mlflow.set_experiment("text-sets")
base = mlflow.transformers.log_model(
    pipeline("text-classification", NAME),
    name="sentiment",
    pip_requirements=["torch", "transformers"],
)

predictor = mc.ConformalClassifier(base.model_uri).calibrate(X_cal, y_cal)
report = mc.evaluate(predictor, X_test, y_test, confidence=args.confidence)
print(report)
info = mc.log_model(predictor, confidence=args.confidence, report=report)

texts = ["A moving, very fine film.", "Dull and awful.", "It is about two hours long."]
with mc.serving(info.model_uri) as server:
    for text, reply in zip(texts, server.ask({"inputs": {"text": texts}}), strict=True):
        print(f"{text:30} {reply['prediction_set']}")
