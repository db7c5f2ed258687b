"""Few-shot classification and novelty detection on a pretrained model's sentence embeddings.

The task is to tell which SciPy subpackage a function belongs to, from the first paragraph of its
docstring. The texts come with SciPy (BSD licence, the SciPy developers), so figures vary a little
with its version. The encoder is all-MiniLM-L6-v2 (Apache 2.0, Sentence Transformers); the first run
downloads its 90 MB ONNX export from the Hugging Face Hub.

In a clone: pip install ".[examples]" && python examples/embeddings.py
"""

import importlib
import inspect
from itertools import batched

import numpy as np
import onnxruntime
import pandas as pd
from huggingface_hub import hf_hub_download
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from tokenizers import Padding, Tokenizer, Truncation

import bayesgauss as bg

MODEL_NAME = "Xenova/all-MiniLM-L6-v2"
CLASSES = ["fft", "interpolate", "linalg", "ndimage", "optimize", "signal", "special", "stats"]
# Subjects that no classifier is trained on: other mathematics, and general programming.
NOVEL_MODULES = {
    "near": ["scipy.integrate", "scipy.sparse.csgraph", "scipy.spatial.distance"],
    "far": ["calendar", "logging", "shutil", "urllib.request"],
}
SHOT_COUNTS = (2, 5, 10, 20)  # training texts in each class
TEST_COUNT = 15  # test texts in each class
REPEAT_COUNT = 10
ATYPICALITY_THRESHOLD = 0.95


def read_descriptions(module_name: str) -> list[str]:
    """Return the distinct first paragraphs of a module's function and class docstrings."""
    module, descriptions = importlib.import_module(module_name), set()
    for name in module.__all__:
        if callable(member := getattr(module, name)):
            paragraphs = (inspect.getdoc(member) or "").split("\n\n")
            # A compiled function's docstring starts with its signature.
            texts = (" ".join(each.split()) for each in paragraphs if f"{name}(" not in each)
            descriptions.add(next(texts, ""))
    return sorted(descriptions - {""})


def embed_texts(texts: list[str]) -> np.ndarray:
    """Return (N, 384) unit vectors: the mean of each text's token embeddings."""
    tokenizer = Tokenizer.from_pretrained(MODEL_NAME).compile()
    session = onnxruntime.InferenceSession(hf_hub_download(MODEL_NAME, "onnx/model.onnx"))
    sums = []
    for batch in batched(texts, 16):
        encodings = tokenizer.encode_batch(batch, padding=Padding(), truncation=Truncation(64))
        mask = np.array([each.attention_mask for each in encodings], np.int64)
        ids = np.array([each.ids for each in encodings], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        [token_embeddings] = session.run(["last_hidden_state"], inputs)
        sums.append((token_embeddings * mask[..., None]).sum(1))
    vectors = np.concatenate(sums)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


modules = {name: [f"scipy.{name}"] for name in CLASSES} | NOVEL_MODULES
corpus = pd.DataFrame(
    [
        (label, text)
        for label, module_names in modules.items()
        for module_name in module_names
        for text in read_descriptions(module_name)
    ],
    columns=["label", "text"],
).drop_duplicates("text", ignore_index=True)
X, y = embed_texts(corpus["text"].tolist()), corpus["label"].to_numpy()
print(f"{len(X):,} texts, {X.shape[1]} features, {len(CLASSES)} classes")

models = {
    "Bayesian Gaussian": bg.BayesianGaussianClassifier(calibrate=True),
    # Unit vectors need a weak penalty: at the default one the probabilities stay nearly uniform.
    "logistic regression": LogisticRegression(alpha=0.01, max_iter=1000),
}


def score_novelty(model: object, rows: np.ndarray) -> np.ndarray:
    """Logistic regression has no density, so its score is one minus its top probability."""
    if hasattr(model, "atypicality"):
        return model.atypicality(rows)
    return 1 - model.predict_proba(rows).max(1)


rng, scores, flagged_fractions = np.random.default_rng(0), [], []
for _ in range(REPEAT_COUNT):
    shuffled = [rng.permutation(np.flatnonzero(y == label)) for label in CLASSES]
    test = np.concatenate([indices[:TEST_COUNT] for indices in shuffled])
    groups = {"test": X[test]} | {group: X[y == group] for group in NOVEL_MODULES}
    for shot_count in SHOT_COUNTS:
        train = np.concatenate([indices[TEST_COUNT:][:shot_count] for indices in shuffled])
        for name, model in models.items():
            model.fit(X[train], y[train])
            novelty = {group: score_novelty(model, rows) for group, rows in groups.items()}
            score = {"shots": shot_count, "model": name, "error": 1 - model.score(X[test], y[test])}
            score["log loss"] = log_loss(y[test], model.predict_proba(X[test]))
            for group in NOVEL_MODULES:
                values = np.r_[novelty["test"], novelty[group]]
                score[f"AUC, {group}"] = roc_auc_score(np.arange(len(values)) >= len(test), values)
            scores.append(score)
            if hasattr(model, "atypicality"):
                flagged = {
                    key: np.mean(each > ATYPICALITY_THRESHOLD) for key, each in novelty.items()
                }
                flagged_fractions.append({"shots": shot_count} | flagged)

print(f"\nMeans over {REPEAT_COUNT} splits. AUC separates novel texts from test texts.\n")
print(pd.DataFrame(scores).groupby(["shots", "model"]).mean().round(3).to_string())
# Atypicality is calibrated on leave-one-out distances, so its threshold needs no novel texts.
print(f"\nThe fraction of texts with an atypicality above {ATYPICALITY_THRESHOLD}:\n")
print(pd.DataFrame(flagged_fractions).groupby("shots").mean().round(2).to_string())
