"""From a table to a paper's tables and figures, on the wine data.

Usage: python research_script.py [OUTPUT_DIRECTORY]. The default directory is wine_results.
"""

import sys
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bayesgauss as bg

SEED = 0
PAIR = ("alcohol", "flavanoids")

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else "wine_results")
output_directory.mkdir(parents=True, exist_ok=True)
wine = load_wine(as_frame=True)
X, y = wine.data, wine.target.map({0: "cultivar 1", 1: "cultivar 2", 2: "cultivar 3"})
X_train, X_test, y_train, y_test = train_test_split(
    X, y, train_size=60, stratify=y, random_state=SEED
)

# Does the posterior predictive beat the point estimates, and a standard baseline?
logistic = make_pipeline(StandardScaler(), LogisticRegression())
table = bg.compare(
    X_train,
    y_train,
    test=(X_test, y_test),
    covariance_types=["full", "diag"],
    extra={"logistic": logistic},
)
table.to_csv(output_directory / "comparison.csv")
print(table[["error", "log_loss", "brier"]].round(3))

# What is known about the classes?
ml = bg.GaussianClassifier().fit(X_train, y_train)
bayes = bg.BayesianGaussianClassifier().fit(X_train, y_train)
posterior = bayes.sample_posterior(random_state=SEED)
az.summary(posterior, var_names=["mean"]).to_csv(output_directory / "class_means.csv")
bg.save(bayes, output_directory / "wine.model")

# Which predictions are the least certain, and do they depend on the prior?
result = bg.uncertainty(posterior, X_test, level=0.9)
best = result.isel({"class": result["probability"].argmax("class")})
predictions = best.to_dataframe().assign(y_true=y_test, atypicality=bayes.atypicality(X_test))
predictions.to_csv(output_directory / "predictions.csv")
print("\nThe least certain test wines, with 90% intervals:")
columns = ["y_true", "class", "probability", "lower", "upper"]
print(predictions.nsmallest(5, "probability")[columns].round(2))
print("\nWith the prior's strength multiplied by a factor:")
print(bg.prior_sensitivity(bayes, X_test).round(3))

figure, axes = plt.subplot_mosaic("abc\ndef", figsize=(16, 8), layout="constrained")
rows = (X_train, y_train)
bg.plot.densities(bayes, *rows, features=PAIR, ax=axes["a"])
bg.plot.decision_regions(
    bayes, *rows, features=PAIR, reference=ml, posterior=posterior, draws=15, ax=axes["b"]
)
bg.plot.uncertainty_map(
    bayes, *rows, features=PAIR, quantity="mutual_information", ax=axes["c"]
).get_legend().remove()
models = {"ML": ml, "Predictive": bayes}
bg.plot.comparison(table, axes["d"])
bg.plot.roc_curves(models, X_test, y_test, ax=axes["e"])
bg.plot.learning_curves(models, X, y, random_state=SEED, ax=axes["f"])
for letter, ax in axes.items():
    ax.set_title(letter, loc="left", fontweight="bold")
figure.savefig(output_directory / "figure.pdf")
figure.savefig(output_directory / "figure.png")
print(f"\nTables, figures and the model are in {output_directory}.")
