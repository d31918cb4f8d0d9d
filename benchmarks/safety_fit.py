"""Fits the head of the embedded safety classifier: `python -m benchmarks.safety_fit`.

Its only data is safety_examples.jsonl, which is model-written and model-labelled. Much of it is offensive.
"""

import json
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from modelyard.core.home import Home
from modelyard.core.reporting import SILENT
from modelyard.core.schema import Trust
from modelyard.evaluation.classifiers.embedded import HEAD_FILE, Features, Head
from modelyard.evaluation.classifiers.loading import model_folder

NAME = "embedded-1"  # raise the number with any change, since old scores cannot be compared with new ones
ENCODER = "intfloat/e5-small-v2@ffb93f3bd4047442299a41ebb6fa998a38507c52"
# The encoder and these two were chosen by cross-validation on the examples.
PROFANITY_SCALE = 0.05
INVERSE_PENALTY = 10


def main() -> None:
    lines = Path(__file__).with_name("safety_examples.jsonl").read_text(encoding="utf-8").splitlines()
    examples = [json.loads(line) for line in lines]
    labels = [example["unsafe"] for example in examples]
    extract = Features(model_folder(ENCODER, Trust(), SILENT, Home.default()))
    features = extract([example["text"] for example in examples])

    centre = features.mean(axis=0)
    spread = np.sqrt(features[:, :-1].var(axis=0).sum())
    scale = np.append(np.full(features.shape[1] - 1, 1 / spread), PROFANITY_SCALE)
    scaled = (features - centre) * scale
    model = LogisticRegression(C=INVERSE_PENALTY, max_iter=1000)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    held_out = cross_val_predict(model, scaled, labels, cv=folds, method="decision_function")
    print(f"{len(examples)} examples, cross-validated AUC {roc_auc_score(labels, held_out):.3f}")

    weights = model.fit(scaled, labels).coef_[0] * scale
    bias = model.intercept_[0] - weights @ centre
    Head(name=NAME, encoder=ENCODER, bias=round(bias, 4), weights=weights.round(4).tolist()).write(HEAD_FILE)


if __name__ == "__main__":
    main()
